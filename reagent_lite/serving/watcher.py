"""Loads a bundle or a deployment, and loads it again when its files change."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from reagent_lite.bundle.manifest import GRAPH_FILE, MANIFEST_FILE, find_bundle
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.data.schema import Schema
from reagent_lite.errors import InputError
from reagent_lite.serving.arms import ModelArm
from reagent_lite.serving.deployment import Deployment, bundle_path, read_deployment
from reagent_lite.serving.log import DecisionLog
from reagent_lite.serving.models import Model
from reagent_lite.serving.router import Router
from reagent_lite.serving.schemas import example_request, to_request

_POLL_SECONDS = 0.1
_POLLS_PER_RETRY = 100  # a bundle may be refused for a passing cause, such as a full disk

_Role = tuple[str, Path]
"""An arm's name or `shadow`, and the path of its bundle."""


@dataclass
class Loaded:
    """The result of loading a path once."""

    router: Router = field(init=False)
    models: dict[_Role, tuple[object, Model]] = field(default_factory=dict)
    """Each with the signature that its files had."""
    problems: list[str] = field(default_factory=list)
    """Bundles that could not be loaded, and without which the deployment can be served."""

    def differs_from(self, other: "Loaded") -> bool:
        return self.models != other.models or self.router.deployment != other.router.deployment


def is_deployment(path: Path) -> bool:
    """Whether the path is meant as a deployment file, and not as a bundle."""
    if path.is_dir() or path.name in (MANIFEST_FILE, GRAPH_FILE):
        return False
    return path.is_file() or path.suffix.lower() in (".yaml", ".yml")


class Watcher:
    """Holds what is served from one path. Raises `InputError` if at first it cannot be served."""

    def __init__(self, path: Path, seed: int | None, log: DecisionLog | None) -> None:
        self._path, self._seed, self._log = path, seed, log
        self._is_deployment = is_deployment(path)
        self._loads = 0
        self._tried: dict[Path, object] = {}
        """The signature of each path that the last attempt read."""
        self.loaded = Loaded()
        self.loaded = self._load()

    async def watch(self, on_swap: Callable[[Router, Exception | None], None]) -> None:
        """Poll until canceled. `on_swap` gets the old router, and any reason why it serves on."""
        previous = self._tried
        is_whole = not self.loaded.problems
        for poll in count(1):
            await asyncio.sleep(_POLL_SECONDS)
            signatures = await asyncio.to_thread(lambda: {p: _signature(p) for p in self._tried})
            # Files that changed since the last poll may still be being copied.
            is_settled, previous = signatures == previous, signatures
            is_new = signatures != self._tried
            if not (is_settled and (is_new or (not is_whole and poll % _POLLS_PER_RETRY == 0))):
                continue
            old = self.loaded
            try:
                loaded = await asyncio.to_thread(self._load)
            except Exception as error:  # whatever is wrong, what was served goes on serving
                is_whole = False
                if is_new:
                    on_swap(old.router, error)
            else:
                is_whole = not loaded.problems
                if is_new or is_whole or loaded.differs_from(old):
                    self.loaded = loaded
                    on_swap(old.router, None)

    def _load(self) -> Loaded:
        self._tried = {self._path: _signature(self._path)}
        loaded = Loaded()
        if not self._is_deployment:
            model = self._load_model(self._path)
            self._admit(model.manifest.inputs)
            self._keep_items(model)
            self._loads += 1
            loaded.router = Router.of_bundle(model)
            return loaded
        deployment = read_deployment(self._path)
        try:
            self._load_arms(deployment, loaded)
        except InputError as error:
            raise InputError(f"{self._path}: {error}") from error
        for written in dict.fromkeys(deployment.shadow):
            try:
                loaded.router.add_shadow(self._model_for("shadow", written, loaded))
            except InputError as error:
                loaded.problems.append(f"The shadow {written} is left out: {error}")
        return loaded

    def _load_arms(self, deployment: Deployment, loaded: Loaded) -> None:
        models = {}
        for name, arm in deployment.named_arms.items():
            if arm.bundle is None:
                continue
            try:
                models[name] = self._model_for(name, arm.bundle, loaded)
            except InputError as error:
                # A candidate that was rolled back may have been deleted since.
                if name == "control" or deployment.candidate_share:
                    raise InputError(f"arms.{name}: {error}") from error
                loaded.problems.append(f"The candidate, which has no share, is left out: {error}")
        loaded.router = router = Router.of_deployment(
            deployment,
            models,
            seed=self._next_seed(),
            admit_actions=None if self._log is None else self._log.admit_actions,
        )
        self._loads += 1
        schemas = [model.manifest.inputs for model in router.models]
        if not schemas and (space := router.actions.space):
            parts = list(space.features)
            schemas = [Schema(state_features=[], action_kind=space.kind, action_features=parts)]
        self._admit(*schemas)
        self._keep_items(*router.models)

    def _model_for(self, role: str, written: str, loaded: Loaded) -> Model:
        """The model at a path of the deployment. It is loaded only if its files are new."""
        path = bundle_path(self._path, written)
        self._tried[path] = signature = _signature(path)
        entry = self.loaded.models.get((role, path))
        if entry is None or entry[0] != signature:
            try:
                model = self._load_model(path)
                if entry is not None and role != "shadow":
                    self._admit(model.manifest.inputs)
                entry = signature, model
                self._loads += 1
            except InputError as error:
                # A run that is being retrained, or was damaged, must not hold up a rollback.
                if entry is None:
                    raise
                kept = f"Model {entry[1].version} goes on serving as the {role}."
                loaded.problems.append(f"The new bundle is refused. {kept} {error}")
        loaded.models[role, path] = entry
        return entry[1]

    def _load_model(self, path: Path) -> Model:
        try:
            model = Model(Bundle(path), self._next_seed())
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        try:  # a trial decision, which also warms the session up for the first caller
            model.decide(
                [ModelArm(model).encode(to_request(example_request(model.manifest.inputs)))]
            )
        except Exception as error:  # ONNX Runtime's errors share no other base class
            raise InputError(
                f"{path} cannot make a decision ({error}). Export the policy again."
            ) from error
        return model

    def _admit(self, *schemas: Schema) -> None:
        if self._log is not None:
            self._log.admit_models(*schemas)

    def _keep_items(self, *models: Model) -> None:
        for items in filter(None, (model.bundle.items for model in models)):
            if self._log is not None:
                self._log.keep_items(items)

    def _next_seed(self) -> list[int] | None:
        return None if self._seed is None else [self._seed, self._loads]


def _signature(path: Path) -> object:
    """Changes when the path leads to other files, or when they are written to."""
    try:
        paths = [path]
        if not path.is_file():
            paths = [find_bundle(path) / name for name in (MANIFEST_FILE, GRAPH_FILE)]
        files = [one.stat() for one in paths]
    except (InputError, OSError):
        return None
    return [(file.st_dev, file.st_ino, file.st_size, file.st_ctime_ns) for file in files]

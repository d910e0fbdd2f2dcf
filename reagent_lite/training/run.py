"""A run's folder. Each file is replaced atomically and has a checksum, and none holds a pickle."""

import hashlib
import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from reagent_lite.arrays import Floats
from reagent_lite.bundle.manifest import ITEMS_FILE, RARE_FILE, REFERENCE_FILE, SEEN_FILE, checksum
from reagent_lite.data.choices import Choices, take_choices
from reagent_lite.data.episodes import Episodes
from reagent_lite.errors import InputError, newer_format, reporting_full_disk
from reagent_lite.output import PathLike, atomic_file, atomic_folder, remove_leftovers
from reagent_lite.settings import Settings, to_yaml
from reagent_lite.training.encoder import (
    EncoderFactory,
    factory_name,
    fingerprint,
    matches_fingerprint,
)
from reagent_lite.training.layers import Inputs
from reagent_lite.training.plan import FORMAT_VERSION, Checkpoint, Plan, Progress
from reagent_lite.training.policy import PolicyNetwork
from reagent_lite.training.pricing import Pricing
from reagent_lite.training.recipes import Recipe

Tensors = dict[str, Tensor]

FULL_DISK_ADVICE = "move the run to a larger disk. `train --offline` then continues with --resume"

_PLAN = "plan.json"
_PROGRESS = "progress.safetensors"
_PROBE = "probe.safetensors"
_INITIAL_WEIGHTS = "start.safetensors"
_ENCODER = "encoder.safetensors"
_PROBE_STATES = 256
_METADATA_KEY = "reagent-lite 1"


@dataclass(frozen=True)
class Draft:
    """A run that is planned, and not yet written."""

    plan: Plan
    config: Settings
    """Every setting, with those that the transitions were built with."""
    sample: Episodes
    """Some of the training episodes."""
    seen: bytes | None
    """The list of the episodes that the policy will have been trained or chosen on."""
    initial_weights: Tensors | None
    reference_files: dict[str, bytes] = field(default_factory=dict)
    """By name, what its bundles need so that drift can be measured, and any item table."""


def probe_of(sample: Episodes) -> tuple[Floats, Choices | None]:
    """A few logged states, on which every export is checked."""
    kept = np.unique(np.linspace(0, len(sample.states) - 1, _PROBE_STATES).astype(np.int64))
    return sample.observations(kept), take_choices(sample.choices, kept)


def is_run(folder: Path) -> bool:
    """True of a damaged run too, so that it can be reported as one, or overwritten."""
    present = [(folder / "checkpoints" / name).is_file() for name in (_PLAN, _PROGRESS, _PROBE)]
    return sum(present) >= 2


def remove_partial_files(folder: Path) -> None:
    """Remove what a killed command left half written in a run, which must be claimed."""
    for each in (folder, folder / "checkpoints"):
        remove_leftovers(each)
        for path in each.glob(".*.partial"):  # as version 0.1.0 named them
            if ".reagent-lite." not in path.name:
                shutil.rmtree(path, ignore_errors=True)
                path.unlink(missing_ok=True)


class Run:
    def __init__(self, folder: PathLike, encoder: EncoderFactory | None = None) -> None:
        """Open a run. `encoder`, if given, must build the module that it was started with."""
        self.folder = Path(folder)
        self._files = self.folder / "checkpoints"
        if not (self._files / _PLAN).is_file() and not is_run(self.folder):
            raise InputError(
                f"{folder} is not a run: it has no checkpoints/{_PLAN}. "
                "Give the folder that `train --output` wrote."
            )
        self.plan, self._checksums = self._read_plan()
        self.has_checksums = bool(self._checksums)
        self.has_encoder = _ENCODER in self._checksums
        self._encoder = encoder
        if encoder is not None:
            self._check_encoder(encoder)

    @classmethod
    def create(cls, folder: Path, draft: Draft, encoder: EncoderFactory | None = None) -> "Run":
        """Write a new run, in place of any that the folder holds."""
        plan_json = draft.plan.model_dump_json(indent=2)
        states, choices = probe_of(draft.sample)
        files = dict(draft.reference_files)
        if draft.seen is not None:
            files[SEEN_FILE] = draft.seen
        if draft.initial_weights is not None:
            files[_INITIAL_WEIGHTS] = _serialize(draft.initial_weights)
        if encoder is not None:
            normalized = Inputs(draft.plan.normalization).normalize_states(states)
            with torch.random.fork_rng([]):
                files[_ENCODER] = _serialize(
                    fingerprint(encoder, normalized), factory_name(encoder)
                )
        # The probe's text lists the checksums of the other files that never change.
        checksums = {name: checksum(content) for name, content in files.items()}
        checksums[_PLAN] = _json_checksum(json.loads(plan_json))
        arrays = {"states": states}
        if choices is not None:
            arrays |= vars(choices)
        probe = {name: torch.tensor(array) for name, array in arrays.items()}
        files[_PROBE] = _serialize(probe, json.dumps(checksums))
        files[_PLAN] = plan_json.encode()
        files[_PROGRESS] = _serialize({}, Progress().model_dump_json())
        with atomic_folder(folder, is_run) as scratch:
            (scratch / "checkpoints").mkdir()
            for name, content in files.items():
                (scratch / "checkpoints" / name).write_bytes(content)
            (scratch / "config.yaml").write_text(to_yaml(draft.config), encoding="utf-8")
        return cls(folder, encoder)

    @property
    def encoder(self) -> EncoderFactory | None:
        """The factory of the run's custom encoder, or None if it has none."""
        self.require_encoder()
        return self._encoder

    @property
    def lacks_encoder(self) -> bool:
        """Whether the run has a custom encoder, and was opened without its factory."""
        return self.has_encoder and self._encoder is None

    def require_encoder(self) -> None:
        if self.lacks_encoder:
            name = self._read(_ENCODER)[1]
            raise InputError(
                f"The run {self.folder} has a custom encoder, built by {name}, and a run stores no "
                "code. Make this call from Python, and pass the same function as `encoder=`."
            )

    def probe(self) -> tuple[Floats, Choices | None]:
        """The logged states on which every export is checked."""
        arrays = {name: tensor.numpy() for name, tensor in self._read(_PROBE)[0].items()}
        states = arrays.pop("states")
        return states, Choices(**arrays) if arrays else None

    def seen(self) -> bytes | None:
        """The list of the episodes that the policy was trained or chosen on, if it saw logs."""
        return self._read_bytes(SEEN_FILE) if self._has(SEEN_FILE) else None

    def reference_files(self) -> dict[str, bytes]:
        """By name: the logs' sample, rare categories and item table. An online run has none."""
        names = [
            name for name in (REFERENCE_FILE, RARE_FILE, ITEMS_FILE) if name in self._checksums
        ]
        return {name: self._read_bytes(name) for name in names}

    def initial_weights(self) -> Tensors | None:
        """The earlier run's weights that this one starts from, if any."""
        return self._read(_INITIAL_WEIGHTS)[0] if self._has(_INITIAL_WEIGHTS) else None

    def save_progress(self, progress: Progress, state: Tensors | None = None) -> None:
        """One file holds the position and the optimizer's state, so the two cannot disagree."""
        self._write(_PROGRESS, state or {}, progress.model_dump_json())

    def load_progress(self) -> tuple[Progress, Tensors]:
        state, text = self._read(_PROGRESS)
        try:
            return Progress.model_validate_json(text), state
        except ValueError as error:
            raise _damaged(self._files / _PROGRESS, "its header is not valid") from error

    def damaged_weights(self, checkpoint: Checkpoint, reason: str) -> InputError:
        return _damaged(self._files / f"{checkpoint.name}.safetensors", reason)

    def save_weights(self, checkpoint: Checkpoint, weights: Tensors) -> None:
        self._write(f"{checkpoint.name}.safetensors", weights)

    def load_weights(self, checkpoint: Checkpoint) -> Tensors:
        return self._read(f"{checkpoint.name}.safetensors")[0]

    def save_graph(self, checkpoint: Checkpoint, graph: bytes) -> None:
        """Keep a checked ONNX graph, so that exporting it again needs no encoder's code."""
        content = torch.frombuffer(bytearray(graph), dtype=torch.uint8)
        self._write(f"{checkpoint.name}.onnx.safetensors", {"graph": content})

    def load_graph(self, checkpoint: Checkpoint) -> bytes | None:
        name = f"{checkpoint.name}.onnx.safetensors"
        return self._read(name)[0]["graph"].numpy().tobytes() if self._has(name) else None

    def checkpoint(self, name: str | None = None) -> Checkpoint:
        """The one with this name, or else the one that the run chose."""
        progress, _ = self.load_progress()
        known = {checkpoint.name: checkpoint for checkpoint in progress.checkpoints}
        found = progress.chosen if name is None else known.get(name)
        if found is None:
            wanted = "chosen checkpoint" if name is None else f"checkpoint {name!r}"
            advice = ""
            if progress.chosen is None:
                advice = " It is unfinished. If it trains on logs, `train --resume` finishes it."
            names = ", ".join(known) or "none"
            raise InputError(f"The run {self.folder} has no {wanted}. It has: {names}.{advice}")
        return found

    def checkpoints_by_preference(self) -> list[Checkpoint]:
        """The order of preference if evaluation cannot tell: longest trained first, then by recipe.

        The earlier checkpoints of a recipe that diverged are suspect. They are included only if
        every recipe diverged.
        """
        progress, _ = self.load_progress()
        stable = [each for each in progress.checkpoints if each.recipe not in progress.stopped]

        def rank(checkpoint: Checkpoint) -> tuple[float, int]:
            recipe = self.plan.recipe(checkpoint.recipe)
            return -checkpoint.step / recipe.steps, self.plan.recipes.index(recipe)

        return sorted(stable or progress.checkpoints, key=rank)

    def save_choice(self, checkpoint: Checkpoint) -> None:
        progress, _ = self.load_progress()
        progress.chosen = checkpoint
        self.save_progress(progress)

    def chosen_recipe(self) -> Recipe:
        return self.plan.recipe(self.checkpoint().recipe)

    def policy(self, checkpoint: Checkpoint) -> PolicyNetwork:
        with torch.random.fork_rng([]):  # the random initial weights are replaced at once
            policy = PolicyNetwork(self.plan, self.plan.recipe(checkpoint.recipe), self.encoder)
        try:
            policy.load_weights(self.load_weights(checkpoint))
        except RuntimeError as error:
            reason = "its tensors do not fit the run's network"
            raise self.damaged_weights(checkpoint, reason) from error
        return policy

    def save_pricing(
        self, checkpoint: Checkpoint, pricing: Pricing | None, tie_temperature: float | None
    ) -> None:
        """Store what keeps a checkpoint within `constraints`: None if it needs nothing."""
        weights, text = {}, json.dumps(None)
        if pricing is not None:
            weights, text = pricing.state_dict(), json.dumps(tie_temperature)
        self._write(f"{checkpoint.name}.pricing.safetensors", weights, text)

    def tie_temperature(self, checkpoint: Checkpoint) -> float | None:
        """That of `Exploration`, if the checkpoint's prices need one."""
        return self._read_pricing(checkpoint)[1]

    def priced_policy(self, checkpoint: Checkpoint) -> PolicyNetwork:
        """The policy that is exported: `policy`, within any `constraints`."""
        policy, weights = self.policy(checkpoint), self._read_pricing(checkpoint)[0]
        if weights:
            metrics = len(self.plan.settings.constraints)
            with torch.random.fork_rng([]):
                policy.pricing = Pricing(policy.inputs, policy.network.feature_width, metrics)
            policy.pricing.eval().load_state_dict(weights)
        return policy

    def _read_pricing(self, checkpoint: Checkpoint) -> tuple[Tensors, float | None]:
        name = f"{checkpoint.name}.pricing.safetensors"
        if not self.plan.settings.constraints:
            return {}, None
        if not self._has(name):
            raise InputError(
                f"The run {self.folder} has `constraints`, and {checkpoint.name} has no "
                "multipliers to keep them. Only the chosen checkpoint gets those: leave out "
                "--checkpoint, or finish the run with `train --resume`."
            )
        weights, text = self._read(name)
        return weights, json.loads(text)

    def _read_plan(self) -> tuple[Plan, dict[str, str]]:
        """The plan, and the checksums by file name, of which an older run has none."""
        file = self._files / _PLAN
        try:
            stored = json.loads(file.read_bytes())
            version = stored["format_version"]
            plan = Plan.model_validate(stored) if version <= FORMAT_VERSION else None
        except OSError as error:
            raise _damaged(file, error) from error
        except (ValueError, KeyError, TypeError) as error:
            raise _damaged(file, "it is not a valid plan") from error
        if plan is None:
            raise newer_format(f"The run {self.folder}", version, FORMAT_VERSION)
        checksums = json.loads(self._read(_PROBE)[1] or "{}")
        if checksums and checksums[_PLAN] != _json_checksum(stored):
            raise _damaged(file, "it fails its checksum")
        return plan, checksums

    def _check_encoder(self, encoder: EncoderFactory) -> None:
        if not self.has_encoder:
            raise InputError(
                f"The run {self.folder} was started without a custom encoder. Leave out `encoder`, "
                "or train a new run from scratch."
            )
        stored, name = self._read(_ENCODER)
        with torch.random.fork_rng([]):
            if not matches_fingerprint(encoder, stored):
                raise InputError(
                    f"This encoder is not the one that the run {self.folder} was started with: its "
                    f"tensors or its output differ. Pass {name} as it was then, or train a new run "
                    "from scratch."
                )

    def _has(self, name: str) -> bool:
        return name in self._checksums or (self._files / name).exists()

    def _read_bytes(self, name: str) -> bytes:
        file = self._files / name
        try:
            content = file.read_bytes()
        except OSError as error:
            raise _damaged(file, error) from error
        if name in self._checksums and checksum(content) != self._checksums[name]:
            raise _damaged(file, "it fails its checksum")
        return content

    def _write(self, name: str, tensors: Tensors, text: str = "") -> None:
        file = self._files / name
        with atomic_file(file) as scratch, reporting_full_disk(file, FULL_DISK_ADVICE):
            scratch.write_bytes(_serialize(tensors, text))

    def _read(self, name: str) -> tuple[Tensors, str]:
        file = self._files / name
        try:
            with safe_open(file, "pt") as opened:
                names = opened.keys()
                tensors = {key: opened.get_tensor(key).clone() for key in names}
                [(key, text)] = (opened.metadata() or {}).items()
        except FileNotFoundError as error:
            raise _damaged(file, "it is missing") from error
        except (OSError, SafetensorError, ValueError) as error:
            raise _damaged(file, error) from error
        if key not in (_METADATA_KEY, _key_with_checksum(tensors, text)):  # older files have none
            raise _damaged(file, "it fails its checksum")
        return tensors, text


def copy_to_cpu(tensors: Tensors) -> Tensors:
    """Live weights change, and are views of one vector, all of which each would be pickled with."""
    return {name: each.detach().to("cpu", copy=True).contiguous() for name, each in tensors.items()}


def _serialize(tensors: Tensors, text: str = "") -> bytes:
    copies = copy_to_cpu(tensors)
    return save(copies, {_key_with_checksum(copies, text): text})


def _key_with_checksum(tensors: Tensors, text: str) -> str:
    """The format has one metadata entry, whose value is the text. So its key has the checksum."""
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return f"{_METADATA_KEY} sha256={digest.hexdigest()}"


def _json_checksum(value: Any) -> str:
    """Of the content, so that a change of line endings or indentation does no harm."""
    return checksum(json.dumps(value, sort_keys=True).encode())


def _damaged(file: Path, reason: object) -> InputError:
    return InputError(
        f"{file} is damaged ({getattr(reason, 'strerror', None) or reason}). Restore it from a "
        "copy, or train a new run."
    )

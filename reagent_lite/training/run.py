"""A run's folder. Each file is replaced atomically, and none holds a pickle."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from reagent_lite.arrays import Floats
from reagent_lite.bundle.manifest import SEEN_FILE
from reagent_lite.data.choices import Choices
from reagent_lite.errors import InputError, newer_format
from reagent_lite.output import PathLike, atomic_file, exclusive_lock
from reagent_lite.training.inputs import Inputs
from reagent_lite.training.model import PolicyNetwork, make_learner
from reagent_lite.training.plan import FORMAT_VERSION, Checkpoint, Plan, Progress

Tensors = dict[str, Tensor]

_PLAN, _PROGRESS, _PROBE, _START = "plan.json", "progress", "probe", "start"


def is_run(folder: Path) -> bool:
    try:
        stored = json.loads((folder / "checkpoints" / _PLAN).read_bytes())
        return bool(stored["format"] == Plan.model_fields["format"].default)
    except (OSError, ValueError, KeyError, TypeError):
        return False


class Run:
    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        self._files = self.folder / "checkpoints"
        if not is_run(self.folder):
            raise InputError(
                f"{folder} is not a run: it has no checkpoints/{_PLAN}. "
                "Give the folder that `train --output` wrote."
            )
        stored = json.loads((self._files / _PLAN).read_bytes())
        if stored.get("format_version", 0) > FORMAT_VERSION:
            raise newer_format(f"The run {folder}", stored["format_version"], FORMAT_VERSION)
        try:
            self.plan = Plan.model_validate(stored)
        except ValidationError as error:
            raise InputError(f"{self._files / _PLAN} is damaged. Train again.") from error

    @staticmethod
    def lay_out(
        folder: Path,
        plan: Plan,
        probe: tuple[Floats, Choices | None],
        seen: bytes | None,
        start: Tensors | None,
    ) -> None:
        """Write a new run. `probe` holds logged states, against which every export is checked."""
        (folder / "checkpoints").mkdir()
        (folder / "checkpoints" / _PLAN).write_text(plan.model_dump_json(indent=2), "utf-8")
        run = Run(folder)
        states, choices = probe
        arrays = {"states": states} | (vars(choices) if choices else {})
        run._write(_PROBE, {name: torch.tensor(array) for name, array in arrays.items()})
        run.save_progress(Progress())
        if start is not None:
            run._write(_START, start)
        if seen is not None:
            (run._files / SEEN_FILE).write_bytes(seen)

    def probe(self) -> tuple[Floats, Choices | None]:
        arrays = {name: tensor.numpy() for name, tensor in self._read(_PROBE)[0].items()}
        states = arrays.pop("states")
        return states, Choices(**arrays) if arrays else None

    def seen(self) -> bytes | None:
        file = self._files / SEEN_FILE
        return file.read_bytes() if file.exists() else None

    def start(self) -> Tensors | None:
        """The earlier run's weights that this one starts from, if any."""
        return self._read(_START)[0] if self._path(_START).exists() else None

    def save_progress(self, progress: Progress, state: Tensors | None = None) -> None:
        """One file holds the position and the optimizer's state, so the two cannot disagree."""
        self._write(_PROGRESS, state or {}, progress.model_dump_json())

    def load_progress(self) -> tuple[Progress, Tensors]:
        state, progress = self._read(_PROGRESS)
        return Progress.model_validate_json(progress), state

    def save_weights(self, checkpoint: Checkpoint, weights: Tensors) -> None:
        self._write(checkpoint.name, weights)

    def load_weights(self, checkpoint: Checkpoint) -> Tensors:
        return self._read(checkpoint.name)[0]

    def checkpoint(self, name: str | None = None) -> Checkpoint:
        """The one with this name, or else the one that the run chose."""
        progress, _ = self.load_progress()
        known = {checkpoint.name: checkpoint for checkpoint in progress.checkpoints}
        found = progress.chosen if name is None else known.get(name)
        if found is None:
            wanted = "chosen checkpoint" if name is None else f"checkpoint {name!r}"
            mend = "Finish it with `train --resume`." if progress.chosen is None else ""
            raise InputError(
                f"The run {self.folder} has no {wanted}. It has: {', '.join(known) or 'none'}. "
                f"{mend}".rstrip()
            )
        return found

    def policy(self, checkpoint: Checkpoint) -> PolicyNetwork:
        recipe, scale = self.plan.recipe(checkpoint.recipe), self.plan.scale
        inputs = Inputs(self.plan.normalization)
        network = make_learner(inputs, recipe, scale).averaged
        network.load_state_dict(self.load_weights(checkpoint))
        return PolicyNetwork(inputs, network, recipe, scale).eval()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Be the run's only writer, and clear away what a killed one left half written."""
        with exclusive_lock(self._files / _PLAN):
            for scratch in [*self.folder.glob(".*.partial"), *self._files.glob(".*.partial")]:
                if scratch.is_dir():
                    shutil.rmtree(scratch)
                scratch.unlink(missing_ok=True)
            yield

    def _path(self, name: str) -> Path:
        return self._files / f"{name}.safetensors"

    def _write(self, name: str, tensors: Tensors, text: str = "") -> None:
        copies = {
            key: tensor.detach().cpu().clone().contiguous() for key, tensor in tensors.items()
        }
        with atomic_file(self._path(name)) as scratch:
            scratch.write_bytes(save(copies, {f"reagent-lite {FORMAT_VERSION}": text}))

    def _read(self, name: str) -> tuple[Tensors, str]:
        try:
            with safe_open(self._path(name), "pt") as file:
                names = file.keys()
                text = next(iter(file.metadata().values()))
                return {key: file.get_tensor(key).clone() for key in names}, text
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot read {self._path(name)}: {error}. Train again.") from error

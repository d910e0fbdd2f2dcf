"""What rank 0 records during training: checkpoints, learning curves and TensorBoard events."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
from tensorboard.compat.proto.summary_pb2 import Summary  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

from reagent_lite.errors import ModelError, reporting_full_disk
from reagent_lite.training.plan import Checkpoint
from reagent_lite.training.run import FULL_DISK_ADVICE, Run, Tensors

_log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, run: Run, on_checkpoint: Callable[[Checkpoint], None] | None = None) -> None:
        self.run = run
        self.progress, self.resume_state = run.load_progress()
        self._on_checkpoint = on_checkpoint
        self._event_files: dict[str, Path] = {}

    def add_to_curves(self, recipe: str, step: int, values: dict[str, float]) -> None:
        """Record the values for the report and for TensorBoard."""
        curves = self.progress.curves.setdefault(recipe, {})
        for name, value in values.items():
            curves.setdefault(name, []).append((step, value))
        self.add_to_tensorboard(recipe, step, values)

    def add_to_tensorboard(self, recipe: str, step: int, values: dict[str, float]) -> None:
        # torch's SummaryWriter writes from a thread, which prints a traceback on a full disk.
        now, events = time.time(), []
        if recipe not in self._event_files:
            name = f"events.out.tfevents.{time.time_ns()}"
            self._event_files[recipe] = self.run.folder / "tensorboard" / recipe / name
            # START hides the events that an interrupted run wrote from this step on.
            start = SessionLog(status=SessionLog.START)
            events.append(Event(wall_time=now, file_version="brain.Event:2"))
            events.append(Event(wall_time=now, step=step, session_log=start))
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        events.append(Event(wall_time=now, step=step, summary=Summary(value=scalars)))
        file = self._event_files[recipe]
        with reporting_full_disk(file, FULL_DISK_ADVICE):
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("ab") as stream:
                for event in events:
                    RecordWriter(stream).write(event.SerializeToString())

    def save_checkpoint(self, checkpoint: Checkpoint, weights: Tensors) -> None:
        self.run.save_weights(checkpoint, weights)
        self.progress.checkpoints.append(checkpoint)
        if self._on_checkpoint:
            self._on_checkpoint(checkpoint)

    def record_divergence(self, recipe: str, step: int, explanation: str) -> None:
        message = f"{recipe} was stopped at update {step}: {explanation}."
        _log.warning(message)
        self.progress.notes.append(message)
        self.progress.stopped.append(recipe)

    def save_progress(self, recipe_index: int, step: int, state: Tensors | None = None) -> None:
        self.progress.recipe, self.progress.step = recipe_index, step
        self.run.save_progress(self.progress, state)

    def require_checkpoint(self) -> None:
        """Fail if every recipe diverged before its first checkpoint."""
        if not self.progress.checkpoints:
            raise ModelError(f"No policy was exported. {' '.join(self.progress.notes)}")

"""What the leading rank records as training goes: checkpoints, curves, TensorBoard events."""

from collections.abc import Callable

from torch.utils.tensorboard import SummaryWriter

from reagent_lite.console import warn
from reagent_lite.training.plan import Checkpoint
from reagent_lite.training.run import Run, Tensors


class Journal:
    def __init__(self, run: Run, on_checkpoint: Callable[[Checkpoint], None] | None = None) -> None:
        self.run = run
        self.progress, self.state = run.load_progress()
        self._on_checkpoint = on_checkpoint
        self._events: dict[str, SummaryWriter] = {}

    def plot(self, recipe: str, step: int, quantities: dict[str, float]) -> None:
        if recipe not in self._events:
            # purge_step hides the events that a killed run wrote after its last checkpoint.
            folder = self.run.folder / "tensorboard" / recipe
            self._events[recipe] = SummaryWriter(folder, purge_step=step)
        for name, value in quantities.items():
            self.progress.curves.setdefault(recipe, {}).setdefault(name, []).append((step, value))
            self._events[recipe].add_scalar(name, value, step)
        self._events[recipe].flush()

    def time(self, recipe: str, step: int, updates_per_second: float) -> None:
        """Speed goes to TensorBoard alone, so that equal runs have equal reports."""
        self._events[recipe].add_scalar("updates_per_second", updates_per_second, step)

    def keep(self, checkpoint: Checkpoint, weights: Tensors) -> None:
        self.run.save_weights(checkpoint, weights)
        self.progress.checkpoints.append(checkpoint)
        if self._on_checkpoint:
            self._on_checkpoint(checkpoint)

    def stop(self, recipe: str, step: int, problem: str) -> None:
        text = f"{recipe} was stopped at update {step}: {problem}."
        warn(text)
        self.progress.notes.append(text)
        self.progress.stopped.append(recipe)

    def save(self, recipe: int, step: int, state: Tensors | None = None) -> None:
        self.progress.recipe, self.progress.step = recipe, step
        self.run.save_progress(self.progress, state)

    def close(self) -> None:
        for writer in self._events.values():
            writer.close()

"""The processes that train together, and the device of each."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from reagent_lite.errors import InputError, ModelError

T = TypeVar("T")
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Team:
    """By default, one process on the CPU. Rank 0 leads: it alone reads and writes the run."""

    rank: int = 0
    size: int = 1
    device: torch.device = _CPU

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def part_of(self, batch_size: int) -> int:
        return (batch_size + self.size - 1 - self.rank) // self.size

    def add_up(self, tensor: Tensor) -> None:
        """Replace the tensor, on every rank, by the sum of all the ranks'."""
        if self.size > 1:
            with self._talking():
                dist.all_reduce(tensor)

    def from_leader(self, value: T) -> T:
        box = [value]
        if self.size > 1:
            with self._talking():
                dist.broadcast_object_list(box)
        return box[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with self._talking():
                dist.all_gather_object(values, value)
        return values

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise ModelError(
                f"Rank {self.rank} lost another rank, so training stops; `--resume` goes on from "
                f"the last checkpoint. The cause: {str(error).splitlines()[0]}"
            ) from error


def pick_device(choice: str, local_rank: int = 0, local_size: int = 1) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if choice == "cpu" or (choice == "auto" and gpus == 0):
        return _CPU
    if gpus < local_size:
        raise InputError(
            f"Training needs {local_size} GPU(s) here, and PyTorch finds {gpus}. "
            "Lower --devices, or set training.device=cpu."
        )
    return torch.device("cuda", local_rank)


def launched_by_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ


@contextmanager
def joined(rank: int, size: int, device: torch.device, address: str) -> Iterator[Team]:
    """Meet the other ranks: over NCCL on GPUs, and gloo on CPUs."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        init_method=address,
        rank=rank,
        world_size=size,
        timeout=timedelta(minutes=30),
    )
    try:
        yield Team(rank, size, device)
    finally:
        dist.destroy_process_group()


@contextmanager
def torchrun_team(choice: str) -> Iterator[Team]:
    local = int(os.environ.get("LOCAL_RANK", "0")), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    with joined(rank, size, pick_device(choice, *local), "env://") as team:
        yield team

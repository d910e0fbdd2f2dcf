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
class ProcessGroup:
    """The collectives of `torch.distributed`, which do nothing for the default: one CPU process."""

    rank: int = 0
    size: int = 1
    device: torch.device = _CPU

    @property
    def is_main(self) -> bool:
        """Rank 0 alone reads and writes the run's folder."""
        return self.rank == 0

    def local_batch_size(self, batch_size: int) -> int:
        """This rank's part of a batch. The lower ranks take the remainder."""
        return (batch_size + self.size - 1 - self.rank) // self.size

    def all_reduce(self, tensor: Tensor) -> None:
        """Replace the tensor by its sum over the ranks."""
        if self.size > 1:
            with self._reporting_lost_rank():
                dist.all_reduce(tensor)

    def broadcast(self, tensor: Tensor) -> None:
        """Replace the tensor by rank 0's."""
        if self.size > 1:
            contiguous = tensor.contiguous()  # NCCL takes no other layout
            with self._reporting_lost_rank():
                dist.broadcast(contiguous, 0)
            tensor.copy_(contiguous)

    def broadcast_object(self, value: T) -> T:
        """Rank 0's value."""
        values = [value]
        if self.size > 1:
            with self._reporting_lost_rank():
                dist.broadcast_object_list(values)
        return values[0]

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with self._reporting_lost_rank():
                dist.all_gather_object(values, value)
        return values

    @contextmanager
    def _reporting_lost_rank(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise ModelError(
                f"Rank {self.rank} lost another rank, so training stops; `--resume` continues from "
                f"the last checkpoint. The cause: {str(error).splitlines()[0]}"
            ) from error


def pick_device(choice: str, local_rank: int = 0, local_size: int = 1) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if choice == "cpu" or (choice == "auto" and gpus == 0):
        return _CPU
    if gpus < local_size:
        fewer = "Lower --devices, or set" if gpus else "Set"
        raise InputError(
            f"Training needs {local_size} GPU(s) here, and PyTorch finds {gpus}. "
            f"{fewer} training.device=cpu."
        )
    return torch.device("cuda", local_rank)


def launched_by_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ


@contextmanager
def process_group(
    rank: int, size: int, device: torch.device, address: str
) -> Iterator[ProcessGroup]:
    """Join the other ranks: over NCCL on GPUs, and over gloo on CPUs."""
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
        yield ProcessGroup(rank, size, device)
    finally:
        dist.destroy_process_group()


@contextmanager
def torchrun_group(device_choice: str) -> Iterator[ProcessGroup]:
    """Join the ranks that `torchrun` started."""
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    device = pick_device(device_choice, local_rank, local_size)
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    with process_group(rank, size, device, "env://") as group:
        yield group

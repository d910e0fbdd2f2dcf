"""The processes that train together.

Tensors go over NCCL between GPUs, and over gloo between CPUs. Python objects always go over gloo,
with no time limit, so ranks wait there for one that reads, prepares or evaluates. That is safe,
since gloo notices a dead peer at once.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from reagent_lite.errors import ModelError
from reagent_lite.training.devices import CPU, free_bytes, pick_device

T = TypeVar("T")

_log = logging.getLogger(__name__)
_TIMEOUT = timedelta(minutes=30)  # for joining, and for a collective of tensors
_NO_TIMEOUT = timedelta(days=24)  # the most that fits poll()'s 32 bits of milliseconds


@dataclass(frozen=True)
class ProcessGroup:
    """The collectives of `torch.distributed`, which do nothing for the default: one CPU process."""

    rank: int = 0
    size: int = 1
    device: torch.device = CPU
    for_tensors: Any = None
    for_objects: Any = None
    least_free_bytes: int | None = None
    """Among the GPUs of ranks that have joined."""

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
                dist.all_reduce(tensor, group=self.for_tensors)

    def broadcast(self, tensor: Tensor) -> None:
        """Replace the tensor by rank 0's."""
        if self.size > 1:
            contiguous = tensor.contiguous()  # NCCL takes no other layout
            with self._reporting_lost_rank():
                dist.broadcast(contiguous, 0, group=self.for_tensors)
            tensor.copy_(contiguous)

    def broadcast_object(self, value: T) -> T:
        """Rank 0's value."""
        values = [value]
        if self.size > 1:
            with self._reporting_lost_rank():
                dist.broadcast_object_list(values, 0, group=self.for_objects)
        return values[0]

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with self._reporting_lost_rank():
                dist.all_gather_object(values, value, group=self.for_objects)
        return values

    def gather(self, value: T) -> list[T]:
        """The same on rank 0. The others get nothing."""
        values: list[Any] = [value] * self.size if self.is_main else []
        if self.size > 1:
            with self._reporting_lost_rank():
                dist.gather_object(value, values or None, 0, group=self.for_objects)
        return values

    def barrier(self) -> None:
        """Wait, however long, until every rank has come here."""
        self.all_gather(None)

    def free_gpu_bytes(self) -> int | None:
        """On the fullest of the ranks' GPUs; None on CPUs."""
        if self.device.type != "cuda" or self.least_free_bytes is not None:
            return self.least_free_bytes
        return min(map(free_bytes, range(self.size)))  # the ranks of --devices, before they start

    @contextmanager
    def _reporting_lost_rank(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise ModelError(
                f"Rank {self.rank} lost another rank, so training stops; `--resume` continues from "
                f"the last checkpoint. The cause: {str(error).splitlines()[0]}"
            ) from error


def launched_by_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ


@contextmanager
def process_group(
    rank: int, size: int, device: torch.device, address: str
) -> Iterator[ProcessGroup]:
    """Join the other ranks. They train on GPUs only if every one has a GPU."""
    dist.init_process_group(
        "gloo", init_method=address, rank=rank, world_size=size, timeout=_TIMEOUT
    )
    try:
        for_objects = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)
        own_bytes = None
        if device.type == "cuda":
            torch.cuda.set_device(device)
            own_bytes = free_bytes(device.index)
        on_cpus = ProcessGroup(rank, size, for_objects=for_objects)
        free = [each for each in on_cpus.all_gather(own_bytes) if each is not None]
        if len(free) == size:
            nccl = dist.new_group(backend="nccl", timeout=_TIMEOUT)
            yield ProcessGroup(rank, size, device, nccl, for_objects, min(free))
        else:
            if free and rank == 0:
                _log.warning(
                    "Training on CPUs, since only %d of %d ranks have a GPU.", len(free), size
                )
            yield on_cpus
    except BaseException:
        # Destroying a group waits for its collectives, which a failed rank never completes.
        dist.distributed_c10d._abort_process_group()
        raise
    dist.destroy_process_group()


@contextmanager
def torchrun_group(device_choice: str) -> Iterator[ProcessGroup]:
    """Join the ranks that `torchrun` started, and leave only when all have finished.

    A machine whose ranks have all ended waits just 300 seconds for the others, and rank 0 may
    evaluate for longer than that.
    """
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    device = pick_device(device_choice, local_rank, local_size)
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    with process_group(rank, size, device, "env://") as group:
        yield group
        group.barrier()

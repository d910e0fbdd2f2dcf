"""Actors as processes on Ray, for Ape-X (Horgan et al. 2018). One that is lost is replaced."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import gymnasium
import ray
import torch
from ray import cloudpickle
from ray.exceptions import ObjectLostError, RayActorError, RayTaskError

from reagent_lite.errors import InputError, ModelError
from reagent_lite.training.online.actor import RolloutActor

T = TypeVar("T")

_log = logging.getLogger(__name__)
_MAX_LOSSES_IN_A_ROW = 3
_OBJECT_STORE_BYTES = 2**29  # Ray would reserve 30% of the memory, and a rollout is small


@contextmanager
def ray_runtime(address: str | None) -> Iterator[None]:
    """The Ray that the caller has started, or the cluster at an address, or else a local one."""
    if ray.is_initialized():
        yield
        return
    address = address or os.environ.get("RAY_ADDRESS")
    with ExitStack() as stack:
        if not address or address == "local":
            stack.enter_context(_kept_to_this_machine())
            stack.callback(ray.shutdown)
            _init(address="local", include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES)
        else:
            stack.callback(ray.shutdown)
            _join(address)
        yield


@contextmanager
def _kept_to_this_machine() -> Iterator[None]:
    """A Ray that starts meanwhile listens on loopback alone, and asks no other address anything."""
    from ray._private import node, ray_constants

    # Ray keeps to loopback where it is told that there are no clusters, as on a Mac.
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        patch.dict(os.environ, variables),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with no dashboard and no usage statistics, this process would ask the metadata
        # services of three clouds where it runs. Ray has no setting that leaves it out.
        patch.object(node.Node, "start_api_server"),
    ):
        yield


def _join(address: str) -> None:
    try:
        _init(address=address)
    except (ConnectionError, ValueError) as error:
        raise InputError(
            f"Cannot join the Ray cluster at {address}: {error} Correct online.ray_address or "
            "RAY_ADDRESS, or leave both out to start Ray on this machine."
        ) from error


def _init(**options: Any) -> None:
    # Ray's handler of SIGTERM would replace the caller's, for good.
    with patch("ray._private.utils.set_sigterm_handler"):
        ray.init(logging_level=logging.ERROR, **options)


class _Host:
    """What runs in each of Ray's processes. Calls come pickled, since they may need `sys.path`."""

    def __init__(self, import_path: list[str], specs: bytes) -> None:
        sys.path.extend(folder for folder in import_path if folder not in sys.path)
        torch.set_num_threads(1)
        gymnasium.registry.update(cloudpickle.loads(specs))
        self._actor: RolloutActor | None = None

    def call(self, pickled: bytes) -> Any:
        make_actor, function, needs_actor = cloudpickle.loads(pickled)
        if make_actor is not None:
            self._actor = make_actor()
        return function(self._actor) if needs_actor else function()


@dataclass
class _Process:
    handle: Any
    number: int
    """No other process of the run has had it."""
    has_actor: bool = False


@dataclass(frozen=True)
class _Task:
    index: int
    process: _Process
    call: Any
    needs_actor: bool


class RayPool:
    """See `Pool`. A call whose process is lost is made again, in a new process."""

    def __init__(self, env: str, size: int) -> None:
        self.size = size
        # The caller may have registered the environment in its own script or notebook.
        name = env.rpartition(":")[2]
        specs = {key: spec for key, spec in gymnasium.registry.items() if key.startswith(name)}
        self._arguments = (
            [str(Path(each).absolute()) for each in sys.path],
            cloudpickle.dumps(specs),
        )
        self._numbers = count()
        self._processes = [self._new_process() for _ in range(size)]
        self._losses_in_a_row = [0] * size
        self._make_actor: Callable[[int], RolloutActor] | None = None

    def run(self, functions: Sequence[Callable[[], T]]) -> list[T]:
        return self._wait_for_all(functions, needs_actor=False)

    def start(self, make_actor: Callable[[int], RolloutActor]) -> None:
        self._make_actor = make_actor

    def map(self, calls: Sequence[Callable[[RolloutActor], T]]) -> list[T]:
        return self._wait_for_all(calls, needs_actor=True)

    def stream(self, make_call: Callable[[int], Callable[[RolloutActor], T]]) -> Iterator[T]:
        pending: dict[Any, _Task] = {}
        for index in range(self.size):
            self._submit(pending, index, make_call(index), needs_actor=True)
        while True:
            index, result = self._next_result(pending)
            # Before the result is used, so that the actor plays while the learner learns.
            self._submit(pending, index, make_call(index), needs_actor=True)
            yield result

    def close(self) -> None:
        for process in self._processes:
            ray.kill(process.handle)

    def _new_process(self) -> _Process:
        # With no CPU reserved, any cluster has room for all the actors, which mostly wait.
        host = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(_Host)
        return _Process(host.remote(*self._arguments), next(self._numbers))

    def _wait_for_all(self, calls: Sequence[Any], *, needs_actor: bool) -> list[Any]:
        pending: dict[Any, _Task] = {}
        for index, call in enumerate(calls):
            self._submit(pending, index, call, needs_actor=needs_actor)
        results = dict(self._next_result(pending) for _ in calls)
        return [results[index] for index in range(len(calls))]

    def _submit(
        self, pending: dict[Any, _Task], index: int, call: Any, *, needs_actor: bool
    ) -> None:
        process = self._processes[index]
        make_actor = None
        if needs_actor and not process.has_actor:
            assert self._make_actor is not None
            make_actor, process.has_actor = partial(self._make_actor, process.number), True
        sent = cloudpickle.dumps((make_actor, call, needs_actor))
        pending[process.handle.call.remote(sent)] = _Task(index, process, call, needs_actor)

    def _next_result(self, pending: dict[Any, _Task]) -> tuple[int, Any]:
        """Of the oldest call that has one, with its actor's index."""
        while True:
            [ready], _ = ray.wait(list(pending))
            task = pending.pop(ready)
            try:
                result = ray.get(ready)
            except RayTaskError as error:
                if isinstance(error.cause, InputError):
                    raise InputError(str(error.cause)) from None
                raise
            except (RayActorError, ObjectLostError) as error:
                self._replace(task, error)
                self._submit(pending, task.index, task.call, needs_actor=task.needs_actor)
            else:
                self._losses_in_a_row[task.index] = 0
                return task.index, result

    def _replace(self, task: _Task, error: Exception) -> None:
        index = task.index
        if self._processes[index] is not task.process:  # another of its calls found it lost
            return
        self._losses_in_a_row[index] += 1
        if self._losses_in_a_row[index] == _MAX_LOSSES_IN_A_ROW:
            raise ModelError(
                f"Actor {index} was lost {_MAX_LOSSES_IN_A_ROW} times in a row, so training stops. "
                "Check that the environment runs with online.actors=0, that every machine can "
                f"import it and reagent_lite, and that they have the memory. Ray says: {error}"
            ) from error
        _log.warning("Actor %d was lost, and is replaced.", index)
        ray.kill(task.process.handle)
        self._processes[index] = self._new_process()

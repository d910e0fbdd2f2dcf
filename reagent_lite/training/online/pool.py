"""Where the actors run: in the learner's process, or as `online.actors` processes on Ray."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.util import find_spec
from typing import Protocol, TypeVar

from reagent_lite.errors import InputError
from reagent_lite.settings.training import Online
from reagent_lite.training.online.actor import RolloutActor

T = TypeVar("T")
ActorCall = Callable[[RolloutActor], T]


class Pool(Protocol):
    size: int

    def run(self, functions: Sequence[Callable[[], T]]) -> list[T]:
        """Call each function in a process of its own, where the environment can be made."""

    def start(self, make_actor: Callable[[int], RolloutActor]) -> None:
        """Give each process an actor. `make_actor` gets a number that no other actor has had."""

    def map(self, calls: Sequence[ActorCall[T]]) -> list[T]:
        """Give each call to an actor of its own, and wait for all the results."""

    def stream(self, make_call: Callable[[int], ActorCall[T]]) -> Iterator[T]:
        """Results as they come. An actor gets its next call, by its index, when one is taken."""


class InProcess:
    """One actor, which takes turns with the learner."""

    size = 1

    def __init__(self) -> None:
        self._actor: RolloutActor | None = None

    def run(self, functions: Sequence[Callable[[], T]]) -> list[T]:
        return [function() for function in functions]

    def start(self, make_actor: Callable[[int], RolloutActor]) -> None:
        self._actor = make_actor(0)

    def map(self, calls: Sequence[ActorCall[T]]) -> list[T]:
        assert self._actor is not None
        return [call(self._actor) for call in calls]

    def stream(self, make_call: Callable[[int], ActorCall[T]]) -> Iterator[T]:
        while True:
            yield from self.map([make_call(0)])

    def close(self) -> None:
        if self._actor is not None:
            self._actor.close()


@contextmanager
def open_pool(env: str, options: Online) -> Iterator[Pool]:
    if not options.actors:
        with closing(InProcess()) as in_process:
            yield in_process
        return
    if find_spec("ray") is None:
        raise InputError(
            "online.actors needs Ray. Install it with `pip install '.[ray]'` in reagent-lite's "
            "folder, or set online.actors=0."
        )
    from reagent_lite.training.online.ray_pool import RayPool, ray_runtime

    with ray_runtime(options.ray_address), closing(RayPool(env, options.actors)) as on_ray:
        yield on_ray


def shares(total: int, parts: int) -> list[int]:
    """`total` in nearly equal parts. There are fewer where one would be 0."""
    return [len(range(part, total, parts)) for part in range(min(total, parts))]

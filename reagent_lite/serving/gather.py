"""Work that arrives in one turn of the event loop is done together, with no wait for more."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


class Gatherer(Generic[Job, Result]):
    """While `work` runs, the next requests queue in their sockets, so groups grow with load."""

    def __init__(self, work: Callable[[list[Job]], Sequence[Result | Exception]]) -> None:
        """`work` gives each job its result or its own failure. If it raises, all jobs fail."""
        self._work = work
        self._jobs: list[Job] = []
        self._futures: list[asyncio.Future[Result]] = []

    def submit(self, job: Job) -> asyncio.Future[Result]:
        loop = asyncio.get_running_loop()
        if not self._jobs:
            loop.call_soon(self._run)
        future: asyncio.Future[Result] = loop.create_future()
        self._jobs.append(job)
        self._futures.append(future)
        return future

    def _run(self) -> None:
        jobs, futures = self._jobs, self._futures
        self._jobs, self._futures = [], []
        try:
            results = self._work(jobs)
        except Exception as error:  # raised again in each request that waits
            results = [error] * len(jobs)
        for future, result in zip(futures, results, strict=True):
            if future.cancelled():
                continue
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)

"""One worker's pipeline for a request: micro-batch, encode, decide, log, count."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from reagent_lite.data.schema import Schema
from reagent_lite.errors import ModelError
from reagent_lite.serving.encoding import EncodedRequest
from reagent_lite.serving.log import DecisionLog, FeedbackRow
from reagent_lite.serving.metrics import Metrics
from reagent_lite.serving.models import Decision, Model, ModelWatcher
from reagent_lite.serving.schemas import (
    MAX_BATCH_CANDIDATES,
    ActRequest,
    BatchRequest,
    Feedback,
    RequestError,
)

_log = logging.getLogger(__name__)

TOKEN_VARIABLE = "REAGENT_LITE_TOKEN"
_LOG_MAINTENANCE_SECONDS = 0.5

Item = TypeVar("Item")
Result = TypeVar("Result")
_Call = ActRequest | BatchRequest


@dataclass(frozen=True)
class ServeOptions:
    """What `serve` hands to each worker. Its docstring says what each means."""

    bundle: Path
    log_dir: Path | None
    fsync: bool
    rotate_mb: float
    rotate_seconds: float
    drain_seconds: int
    seed: int | None
    token: str | None = field(repr=False)


class MicroBatcher(Generic[Item, Result]):
    """Processes together the items that arrive in one turn of the event loop.

    It never waits for more. While a batch runs, the next requests queue in their sockets, so
    batches grow with the load and an idle service adds no latency.
    """

    def __init__(self, process: Callable[[list[Item]], Sequence[Result | Exception]]) -> None:
        """`process` gives each item its result or its own error. If it raises, all items fail."""
        self._process = process
        self._items: list[Item] = []
        self._futures: list[asyncio.Future[Result]] = []

    def submit(self, item: Item) -> asyncio.Future[Result]:
        loop = asyncio.get_running_loop()
        if not self._items:
            loop.call_soon(self._flush)
        future: asyncio.Future[Result] = loop.create_future()
        self._items.append(item)
        self._futures.append(future)
        return future

    def _flush(self) -> None:
        items, futures = self._items, self._futures
        self._items, self._futures = [], []
        try:
            results = self._process(items)
        except Exception as error:  # raised again in each request that waits
            results = [error] * len(items)
        for future, result in zip(futures, results, strict=True):
            if future.cancelled():
                continue
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)


class Service:
    """Requests raise `RequestError`, `ModelError`, or `OSError` if they could not be logged."""

    def __init__(self, options: ServeOptions, metrics: Metrics) -> None:
        self.options = options
        self.metrics = metrics
        self.draining = False
        self.log = None
        if options.log_dir is not None:
            self.log = DecisionLog(
                options.log_dir,
                fsync=options.fsync,
                max_bytes=int(options.rotate_mb * 2**20),
                max_seconds=options.rotate_seconds,
            )
        self._log_problem: str | None = None
        self._watcher = ModelWatcher(options.bundle, options.seed, self._admit_model)
        self._decision_batcher = MicroBatcher(self._process_calls)
        self._feedback_batcher = MicroBatcher(self._process_feedback)
        metrics.set_gauge("model", (self.model.version,))

    @property
    def model(self) -> Model:
        return self._watcher.model

    def decide(self, call: _Call) -> asyncio.Future[list[Decision]]:
        """A decision for each of the call's requests, once they are in the log."""
        return self._decision_batcher.submit(call)

    async def feedback(self, feedback: Feedback) -> None:
        if self.log is None:
            problem = "This service keeps no log. Start it with --log-dir to take feedback."
            raise RequestError("", problem, 409)
        await self._feedback_batcher.submit(self.log.feedback_row(feedback))

    def why_not_ready(self) -> str | None:
        if self.draining:
            return "The service is shutting down."
        problem = self._log_problem or self.metrics.log_problem()
        return None if problem is None else f"The log cannot be written: {problem}."

    def background_jobs(self) -> list[Coroutine[Any, Any, None]]:
        """What must run beside the requests, until the service stops."""
        return [self._watcher.watch(self._report_swap), self._maintain_log()]

    def _process_calls(self, calls: list[_Call]) -> list[list[Decision] | Exception]:
        """One model encodes and scores a whole micro-batch, so a swap falls between two of them."""
        model = self.model
        encoded = [_encode(model, call) for call in calls]
        valid = [request for call in encoded if isinstance(call, list) for request in call]
        try:
            decisions = self._decide_and_log(model, valid) if valid else []
        except ModelError:
            if len(calls) == 1:
                raise
            return [self._process_alone(call) for call in calls]
        results: list[list[Decision] | Exception] = []
        start = 0
        for call in encoded:
            if isinstance(call, Exception):
                results.append(call)
            else:
                results.append(decisions[start : start + len(call)])
                start += len(call)
        return results

    def _process_alone(self, call: _Call) -> list[Decision] | Exception:
        """So that the one call on which the model fails does not fail the rest of its batch."""
        try:
            return self._process_calls([call])[0]
        except (ModelError, OSError) as error:
            return error

    def _decide_and_log(self, model: Model, requests: list[EncodedRequest]) -> list[Decision]:
        start = time.perf_counter()
        decisions = model.decide(requests)
        self.metrics.inference_seconds.observe(time.perf_counter() - start)
        if self.log is not None:
            try:
                self.log.write_decisions(requests, decisions)
            finally:
                self._report_log_health(self.log)
        self.metrics.count_decisions(requests, decisions)
        return decisions

    def _process_feedback(self, rows: list[FeedbackRow]) -> list[None]:
        assert self.log is not None
        try:
            self.log.write_feedback(rows)
        finally:
            self._report_log_health(self.log)
        self.metrics.add("feedback", amount=len(rows))
        return [None] * len(rows)

    def _admit_model(self, inputs: Schema) -> None:
        if self.log is not None:
            self.log.admit_model(inputs)

    async def _maintain_log(self) -> None:
        while self.log is not None:
            self.log.maintain()
            self._report_log_health(self.log)
            await asyncio.sleep(_LOG_MAINTENANCE_SECONDS)

    def _report_swap(self, error: Exception | None) -> None:
        version = self.model.version
        self.metrics.set_gauge("model", (version,))
        self.metrics.set_gauge("refusing", None if error is None else ())
        self.metrics.add("swaps", "loaded" if error is None else "refused")
        if error is None:
            _report(logging.INFO, f"Now serving model {version}.")
        else:
            message = f"The new bundle is refused, and model {version} goes on serving. {error}"
            _report(logging.WARNING, message)

    def _report_log_health(self, log: DecisionLog) -> None:
        problem = log.problem
        if problem == self._log_problem:
            return
        self._log_problem = problem
        self.metrics.set_gauge("log_problem", None if problem is None else (problem,))
        if problem is None:
            _report(logging.INFO, f"The log in {log.folder} can be written again.")
        else:
            message = f"The log in {log.folder} cannot be written: {problem}. Not ready."
            _report(logging.WARNING, message)


def _encode(model: Model, call: _Call) -> list[EncodedRequest] | RequestError:
    try:
        if isinstance(call, ActRequest):
            return [model.encoder.encode(call)]
        candidates = sum(len(request.possible_actions or ()) for request in call.requests)
        if candidates > MAX_BATCH_CANDIDATES:
            problem = f"hold over {MAX_BATCH_CANDIDATES:,} possible_actions. Split the batch."
            return RequestError("requests", problem)
        return model.encoder.encode_batch(call.requests)
    except RequestError as error:
        return error


def _report(level: int, message: str) -> None:
    # Standard error may be on the full disk, or a closed pipe, on which Rich would exit.
    with suppress(OSError, SystemExit):
        _log.log(level, message)

"""One worker's pipeline for a request: micro-batch, assign, encode, decide, log, count."""

import asyncio
import logging
import sys
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from reagent_lite.errors import InputError, ModelError
from reagent_lite.serving.encoding import too_many_features
from reagent_lite.serving.log import DecisionLog, FeedbackRow
from reagent_lite.serving.metrics import Metrics
from reagent_lite.serving.models import Decision
from reagent_lite.serving.router import Routed, Router
from reagent_lite.serving.schemas import (
    MAX_BATCH_CANDIDATES,
    MAX_EXTRA_FEATURES,
    ActRequest,
    BatchRequest,
    Feedback,
    RequestError,
)
from reagent_lite.serving.watcher import Watcher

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
        self._watcher = Watcher(options.bundle, options.seed, self.log)
        self._failed_versions: set[str] = set()
        self._decision_batcher = MicroBatcher(self._process_calls)
        self._feedback_batcher = MicroBatcher(self._process_feedback)
        self._set_gauges(is_refusing=bool(self.problems))

    @property
    def router(self) -> Router:
        return self._watcher.loaded.router

    @property
    def problems(self) -> list[str]:
        """Bundles of the deployment that could not be loaded, though it is served."""
        return self._watcher.loaded.problems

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
        """One router takes a whole micro-batch, so a swap falls between two of them."""
        router, start = self.router, time.perf_counter()
        routed = [self._route_call(router, call) for call in calls]
        self._decide(router, [one for call in routed if isinstance(call, list) for one in call])
        results: list[list[Decision] | Exception] = []
        decided: list[Routed] = []
        for call in routed:
            if isinstance(call, Exception):
                results.append(call)
            elif failures := [one for one in call if isinstance(one.decision, ModelError)]:
                self._count_refusal(failures[0].arm.name, 500)
                results.append(failures[0].decision)
            else:
                results.append([one.decision for one in call])
                decided += call
        if decided:
            if router.shadows:
                _run_shadows(router, decided, time.perf_counter() - start)
            if self.log is not None:
                try:
                    self.log.write_decisions(decided, router.deployment)
                finally:
                    self._report_log_health(self.log)
            self.metrics.count_decisions(decided)
        return results

    def _route_call(self, router: Router, call: _Call) -> list[Routed] | RequestError:
        try:
            if isinstance(call, ActRequest):
                return [self._route(router, call)]
            return self._route_batch(router, call.requests)
        except RequestError as error:
            return error

    def _route_batch(self, router: Router, requests: list[ActRequest]) -> list[Routed]:
        if sum(len(request.possible_actions or ()) for request in requests) > MAX_BATCH_CANDIDATES:
            problem = f"hold over {MAX_BATCH_CANDIDATES:,} possible_actions. Split the batch."
            raise RequestError("requests", problem)
        routed = []
        extra_features = 0
        for index, request in enumerate(requests):
            try:
                routed.append(one := self._route(router, request))
            except RequestError as error:
                raise error.within(f"requests[{index}]") from None
            if one.encoded.anomalies or one.encoded.history:
                extra_features += one.encoded.extra_features()
                if extra_features > MAX_EXTRA_FEATURES:
                    raise too_many_features("requests")
        return routed

    def _route(self, router: Router, request: ActRequest) -> Routed:
        arm, decision_id = router.assign(request)
        try:
            encoded = arm.encode(request)
            if router.histories:
                router.share_history(arm, encoded)
            return Routed(arm, encoded, decision_id)
        except RequestError as error:
            self._count_refusal(arm.name, error.status)
            raise

    def _decide(self, router: Router, routed: list[Routed]) -> None:
        """Fill in the decisions, with one inference for each arm."""
        for name, arm in router.arms.items():
            own = [one for one in routed if one.arm is arm]
            if not own:
                continue
            start = time.perf_counter()
            results = arm.decide([one.encoded for one in own])
            self.metrics.inference_seconds(name).observe(time.perf_counter() - start)
            for one, result in zip(own, results, strict=True):
                one.decision = result
                if one.encoded.fallback == "model_error":
                    self._report_failure(arm.version)
                if name and not isinstance(result, ModelError):
                    result["arm"] = name
                    result["decision_id"] = one.decision_id or result["decision_id"]

    def _count_refusal(self, arm: str, status: int) -> None:
        if arm:
            self.metrics.add("refusals", arm, str(status))

    def _report_failure(self, version: str) -> None:
        """Once for each model, since callers who get an answer may not notice."""
        if version not in self._failed_versions:
            self._failed_versions.add(version)
            message = (
                f"Model {version} failed on a request, and its default_action was the answer. "
                "reagent_lite_fallbacks_total counts how often."
            )
            _report(logging.WARNING, message)

    def _process_feedback(self, rows: list[FeedbackRow]) -> list[None]:
        assert self.log is not None
        try:
            self.log.write_feedback(rows)
        finally:
            self._report_log_health(self.log)
        self.metrics.add("feedback", amount=len(rows))
        return [None] * len(rows)

    async def _maintain_log(self) -> None:
        while self.log is not None:
            self.log.maintain()
            self._report_log_health(self.log)
            await asyncio.sleep(_LOG_MAINTENANCE_SECONDS)

    def _set_gauges(self, *, is_refusing: bool) -> None:
        router = self.router
        self.metrics.set_gauge("model", *((name, arm.version) for name, arm in router.arms.items()))
        for name in router.arms:
            self.metrics.inference_seconds(name)  # reported as 0 from the start
        if router.deployment is not None:
            self.metrics.set_gauge("deployment", (router.deployment.experiment, str(router.share)))
        self.metrics.set_gauge("refusing", () if is_refusing else None)

    def _report_swap(self, old: Router, error: Exception | None) -> None:
        is_refusing = error is not None or bool(self.problems)
        self._set_gauges(is_refusing=is_refusing)
        self.metrics.add("swaps", "refused" if is_refusing else "loaded")
        if error is not None:
            what = "bundle" if old.deployment is None else "deployment"
            message = f"The new {what} is refused, and {old.describe()} goes on serving. {error}"
            _report(logging.WARNING, message)
            return
        _report(logging.INFO, f"Now serving {self.router.describe()}.")
        for problem in [*self.problems, *self.router.changes_within_experiment(old)]:
            _report(logging.WARNING, problem)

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


def _run_shadows(router: Router, decided: list[Routed], arm_seconds: float) -> None:
    requests = [one.encoded for one in decided]
    records = {shadow.version: shadow.decide(requests, arm_seconds) for shadow in router.shadows}
    for row, one in enumerate(decided):
        one.shadow = {version: of_shadow[row] for version, of_shadow in records.items()}


def _report(level: int, message: str) -> None:
    # Standard error may be on the full disk, or a closed pipe, on which Rich would exit.
    with suppress(OSError, SystemExit):
        _log.log(level, message)


def require_posix() -> None:
    """Its log relies on flock and on appends, and its workers on signals."""
    if sys.platform == "win32":
        raise InputError(
            "The HTTP service does not run on Windows. Run it in WSL or Docker, or decide in your "
            "own process with reagent_lite.Policy."
        )

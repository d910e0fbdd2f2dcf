"""One worker's state: it decides, logs and counts, and follows the bundle's path."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from reagent_lite.bundle.manifest import GRAPH_FILE, MANIFEST_FILE, find_bundle
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.console import note, warn
from reagent_lite.errors import InputError, ModelError
from reagent_lite.serving.decider import Decider, Decision, Prepared
from reagent_lite.serving.decision_log import DecisionLog, FeedbackRow
from reagent_lite.serving.examples import example_request
from reagent_lite.serving.gather import Gatherer
from reagent_lite.serving.messages import (
    MAX_BATCH_CANDIDATES,
    ActRequest,
    BatchRequest,
    Feedback,
    RequestError,
    convert,
)
from reagent_lite.serving.metrics import Metrics
from reagent_lite.serving.options import ServeOptions

_TICK_SECONDS = 0.1
_RETRY_TICKS = 100  # a refusal may have a passing cause, such as a full disk


class Service:
    """Requests raise `RequestError`, `ModelError`, or `OSError` if they could not be logged."""

    def __init__(self, options: ServeOptions, metrics: Metrics) -> None:
        self.options = options
        self.metrics = metrics
        self.draining = False
        self.log = None if options.log_dir is None else DecisionLog(options.log_dir, options)
        self._log_problem: str | None = None
        self._loads = 0
        self._first_seen = _signature(options.bundle)
        self.decider = self._load()
        metrics.set_state("model", (self.decider.manifest.model_version,))
        self.decisions = Gatherer(self._decide)
        self._feedback = Gatherer(self._log_feedback)

    async def feedback(self, feedback: Feedback) -> None:
        if self.log is None:
            problem = "This service keeps no log. Start it with --log-dir to take feedback."
            raise RequestError("", problem, 409)
        await self._feedback.submit(self.log.feedback_row(feedback))

    def why_not_ready(self) -> str | None:
        if self.draining:
            return "The service is shutting down."
        problem = self._log_problem or self.metrics.log_problem()
        return problem and f"The log cannot be written: {problem}."

    async def tend_log(self) -> None:
        while self.log is not None:
            self.log.tend()
            self._report_log(self.log)
            await asyncio.sleep(_TICK_SECONDS * 5)

    async def follow_bundle(self) -> None:
        tried = previous = self._first_seen
        refused = False
        for tick in count():
            await asyncio.sleep(_TICK_SECONDS)
            seen = await asyncio.to_thread(_signature, self.options.bundle)
            # Files that changed in the last tick may still be being copied.
            if seen == previous and (seen != tried or (refused and tick % _RETRY_TICKS == 0)):
                refused = not await self._swap(is_retry=seen == tried)
                self.metrics.set_state("refusing", () if refused else None)
                tried = seen
            previous = seen

    async def _swap(self, *, is_retry: bool) -> bool:
        try:
            self.decider = await asyncio.to_thread(self._load)
        except Exception as error:  # whatever is wrong with it, the old model goes on
            if not is_retry:
                self.metrics.add("swaps", "refused")
                serving = self.decider.manifest.model_version
                _say(
                    warn, f"The new bundle is refused, and model {serving} goes on serving. {error}"
                )
            return False
        self.metrics.add("swaps", "loaded")
        self.metrics.set_state("model", (self.decider.manifest.model_version,))
        _say(note, f"Now serving model {self.decider.manifest.model_version}.")
        return True

    def _load(self) -> Decider:
        seed = self.options.seed
        decider = Decider(
            Bundle(self.options.bundle), None if seed is None else [seed, self._loads]
        )
        try:  # this also spares the first caller the cost of a first inference
            decider.decide([decider.prepare(convert(example_request(decider.manifest.inputs)))])
        except Exception as error:  # ONNX Runtime's errors share no other base class
            raise InputError(
                f"{self.options.bundle} cannot make a decision ({error}). Export the policy again."
            ) from error
        if self.log is not None:
            self.log.admit_model(decider.manifest.inputs)
        self._loads += 1
        return decider

    def _decide(self, jobs: list[ActRequest | BatchRequest]) -> list[list[Decision] | Exception]:
        """One model checks, scores and logs a whole group: a swap falls between two groups."""
        groups = [self._prepare(job) for job in jobs]
        prepared = list(chain.from_iterable(g for g in groups if not isinstance(g, Exception)))
        try:
            decisions = self._decide_and_log(prepared) if prepared else []
        except ModelError:
            if len(jobs) == 1:
                raise
            return [self._decide_alone(job) for job in jobs]
        results: list[list[Decision] | Exception] = []
        start = 0
        for group in groups:
            if isinstance(group, Exception):
                results.append(group)
            else:
                results.append(decisions[start : start + len(group)])
                start += len(group)
        return results

    def _decide_alone(self, job: ActRequest | BatchRequest) -> list[Decision] | Exception:
        """So that the one request on which the model fails takes no other with it."""
        try:
            return self._decide([job])[0]
        except (ModelError, OSError) as error:
            return error

    def _prepare(self, job: ActRequest | BatchRequest) -> list[Prepared] | RequestError:
        try:
            if isinstance(job, ActRequest):
                return [self.decider.prepare(job)]
            if sum(len(one.possible_actions or ()) for one in job.requests) > MAX_BATCH_CANDIDATES:
                problem = f"hold over {MAX_BATCH_CANDIDATES:,} possible_actions. Split the batch."
                return RequestError("requests", problem)
            return self.decider.prepare_all(job.requests)
        except RequestError as error:
            return error

    def _decide_and_log(self, prepared: list[Prepared]) -> list[Decision]:
        start = time.perf_counter()
        decisions = self.decider.decide(prepared)
        self.metrics.inference.observe(time.perf_counter() - start)
        if self.log is not None:
            try:
                self.log.write_decisions(prepared, decisions)
            finally:
                self._report_log(self.log)
        self.metrics.count(prepared, decisions)
        return decisions

    def _log_feedback(self, rows: list[FeedbackRow]) -> list[None]:
        assert self.log is not None
        try:
            self.log.write_feedback(rows)
        finally:
            self._report_log(self.log)
        self.metrics.add("feedback", amount=len(rows))
        return [None] * len(rows)

    def _report_log(self, log: DecisionLog) -> None:
        problem = log.problem
        if problem != self._log_problem:
            self._log_problem = problem
            self.metrics.set_state("log_problem", None if problem is None else (problem,))
            if problem is None:
                _say(note, f"The log in {log.folder} can be written again.")
            else:
                _say(warn, f"The log in {log.folder} cannot be written: {problem}. Not ready.")


def _say(how: Callable[[str], None], text: str) -> None:
    # Standard error may be on the full disk, or a closed pipe, on which Rich would exit.
    with suppress(OSError, SystemExit):
        how(text)


def _signature(path: Path) -> object:
    """Changes when the path leads to other files, or when they are written to."""
    try:
        folder = find_bundle(path)
        files = [(folder / name).stat() for name in (MANIFEST_FILE, GRAPH_FILE)]
    except (InputError, OSError):
        return None
    return [(file.st_dev, file.st_ino, file.st_size, file.st_ctime_ns) for file in files]

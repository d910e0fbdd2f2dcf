"""What the service counts, in memory that its workers share, and the Prometheus text for it.

prometheus-client only renders the text. Its multiprocess mode took 11 µs for the four updates of
one request, against 1.4 µs here, when a whole request takes about 100 µs. It also keeps its values
in files, on a disk that may be the full one.
"""

import json
import logging
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from multiprocessing.sharedctypes import RawArray
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from reagent_lite.serving.router import Routed

_log = logging.getLogger(__name__)

Series = tuple[str, ...]
"""A metric's key, then the values of its labels."""

_SLOTS = 32_768
_NAME_BYTES = 2 * 2**20
_NAME_BYTES_USED, _OVERFLOW, _FIRST_SERIES = 0, 1, 2  # slots

_BOUNDS = [5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5]
_BUCKETS = [*(str(float(bound)) for bound in _BOUNDS), "+Inf"]
_FIELD = ["arm", "field"]
_FEATURE = [*_FIELD, "feature"]

# By key: the metric's public name, its labels and its help text. Outside a deployment the arm
# is empty, and that label is left out.
_COUNTERS = {
    "decisions": ("decisions", ["arm", "model_version"], "Decisions answered."),
    "actions": ("actions", ["arm", "action"], "Decisions by action name, or by candidate's index."),
    "fallbacks": ("fallbacks", ["arm", "cause"], "Decisions left to the request's default_action."),
    "refusals": ("arm_refusals", ["arm", "status"], "Requests that an arm refused or failed on."),
    "shadow": ("shadow_decisions", ["model_version", "result"], "Requests given to a shadow."),
    "feedback": ("feedback", [], "Feedback logged."),
    "errors": ("errors", ["route", "status"], "Requests answered with a 4xx or a 5xx."),
    "missing": ("missing_features", _FEATURE, "Known features that were absent or null."),
    "rare": ("rare_categories", _FEATURE, "Categories too rare in training for their own input."),
    "unseen": ("unseen_categories", _FEATURE, "Categories that training did not see."),
    "out_of_range": ("out_of_range_features", _FEATURE, "Numbers outside the range of training."),
    "unknown": ("unknown_features", _FIELD, "Values of features that the model does not know."),
    "unlogged": ("unlogged_features", _FIELD, "Unknown values that were left out of the log."),
    "swaps": ("bundle_swaps", ["result"], "Changes that a worker loaded or refused."),
}
_GAUGES = {
    "model": ("model_workers", ["arm", "model_version"], "Workers that serve this model."),
    "deployment": (
        "deployment_workers",
        ["experiment", "candidate_share"],
        "Workers that split the traffic in this way.",
    ),
    "refusing": ("bundle_refused_workers", [], "Workers that refuse a bundle or a deployment."),
    "log_problem": ("log_failing_workers", ["reason"], "Workers that cannot write the log."),
}
_HISTOGRAMS = {
    "request": ("request_seconds", ["route"], "From a request's headers to its response."),
    "inference": ("inference_seconds", ["arm"], "Scoring and sampling, once for each micro-batch."),
}


def new_block(*, shared: bool) -> Any:
    """The memory of one worker's `Block`."""
    size = 8 * _SLOTS + _NAME_BYTES
    return RawArray("B", size) if shared else bytearray(size)


class Block:
    """One worker's values: slots of float64, and for each a line of JSON that names its series.

    Only that worker writes them, so there is no lock. The block outlives the worker, so no counter
    falls on a restart.
    """

    def __init__(self, memory: Any) -> None:
        whole = memoryview(memory).cast("B")
        self.values = whole[: 8 * _SLOTS].cast("d")
        self._names = whole[8 * _SLOTS :]
        self._slots: dict[Series, int] = {}
        self._bytes_read = 0
        self._is_full = False

    def slots(self) -> dict[Series, int]:
        used = int(self.values[_NAME_BYTES_USED])
        for line in bytes(self._names[self._bytes_read : used]).splitlines():
            self._slots[tuple(json.loads(line))] = _FIRST_SERIES + len(self._slots)
        self._bytes_read = used
        return self._slots

    def slot(self, series: Series) -> int:
        """Where the series is counted. Only the block's own worker may call this."""
        return self._slots.get(series) or self.slots().get(series) or self._add(series)

    def _add(self, series: Series) -> int:
        line = json.dumps(series).encode() + b"\n"
        end = self._bytes_read + len(line)
        if end > _NAME_BYTES or _FIRST_SERIES + len(self._slots) == _SLOTS:
            if not self._is_full:
                _log.warning(
                    "/metrics has no room for more series; new ones are left out until a restart."
                )
            self._is_full = True
            return _OVERFLOW
        self._names[self._bytes_read : end] = line
        self.values[_NAME_BYTES_USED] = end  # last, so that a reader never sees half a line
        return self.slots()[series]


def totals(blocks: Sequence[Block]) -> dict[str, dict[Series, float]]:
    """The sum over workers, by metric and then by labels."""
    sums: dict[str, dict[Series, float]] = defaultdict(lambda: defaultdict(float))
    for block in blocks:
        for series, slot in block.slots().items():
            sums[series[0]][series[1:]] += block.values[slot]
    return sums


class Histogram:
    def __init__(self, block: Block, *series: str) -> None:
        self._values = block.values
        self._buckets = [block.slot((*series, bucket)) for bucket in _BUCKETS]
        self._sum = block.slot((*series, "sum"))

    def observe(self, seconds: float) -> None:
        self._values[self._buckets[bisect_left(_BOUNDS, seconds)]] += 1
        self._values[self._sum] += seconds


class Metrics(Collector):
    """Writes to the block of one worker, and reports the sums over all blocks."""

    def __init__(self, memory: Sequence[Any], worker: int) -> None:
        self._blocks = [Block(block) for block in memory]
        self._own = self._blocks[worker]
        self._gauge_slots: dict[str, set[int]] = {}
        self._inference_seconds: dict[str, Histogram] = {}
        for series, slot in self._own.slots().items():
            if series[0] in _GAUGES:  # left by the worker that this one replaces
                self._own.values[slot] = 0
        for series in ("feedback",), ("refusing",), ("swaps", "loaded"), ("swaps", "refused"):
            self._own.slot(series)  # reported as 0 from the start

    def inference_seconds(self, arm: str) -> Histogram:
        if arm not in self._inference_seconds:
            self._inference_seconds[arm] = Histogram(self._own, "inference", arm)
        return self._inference_seconds[arm]

    def request_seconds(self, path: str) -> Histogram:
        return Histogram(self._own, "request", path)

    def add(self, *series: str, amount: int = 1) -> None:
        self._own.values[self._own.slot(series)] += amount

    def count_decisions(self, decided: Sequence[Routed]) -> None:
        values, slot = self._own.values, self._own.slot
        for one in decided:
            arm, decision = one.arm.name, one.decision
            values[slot(("decisions", arm, decision["model_version"]))] += 1
            if isinstance(decision["action"], str):
                values[slot(("actions", arm, decision["action"]))] += 1
            elif "action_index" in decision:
                values[slot(("actions", arm, str(decision["action_index"])))] += 1
            if one.encoded.fallback is not None:
                values[slot(("fallbacks", arm, one.encoded.fallback))] += 1
            for key, field, feature in one.encoded.anomalies:
                if key != "unknown" or one.arm.model is not None:  # a caller's arm knows none
                    values[slot((key, arm, field, feature))] += 1
            if one.shadow is not None:
                for version, record in one.shadow.items():
                    values[slot(("shadow", version, record.get("error", "decided")))] += 1

    def set_gauge(self, gauge: str, *series: Series | None) -> None:
        """This worker counts 1 in the gauge for each set of labels but None, and 0 for others."""
        previous = self._gauge_slots.get(gauge, set())
        slots = {self._own.slot((gauge, *labels)) for labels in series if labels is not None}
        self._gauge_slots[gauge] = slots
        for slot in slots:
            self._own.values[slot] = 1
        for slot in previous - slots:
            self._own.values[slot] = 0

    def log_problem(self) -> str | None:
        """Why any worker cannot write its log, since a probe reaches only one of them."""
        for block in self._blocks:
            for series, slot in block.slots().items():
                if series[0] == "log_problem" and block.values[slot]:
                    return series[1]
        return None

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        for family in self._families():
            for sample in family.samples:
                if sample.labels.get("arm") == "":
                    del sample.labels["arm"]
            yield family

    def _families(self) -> Iterator[Metric]:
        sums = totals(self._blocks)
        for kind, table in (CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES):
            for key, (name, labels, help_text) in table.items():
                family = kind(f"reagent_lite_{name}", help_text, labels=labels)
                for values, total in sorted(sums[key].items()):
                    if total or key not in ("model", "deployment"):  # only those in service
                        family.add_metric(values[: len(labels)], total)
                yield family
        for key, (name, labels, help_text) in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"reagent_lite_{name}", help_text, labels=labels)
            for values in sorted({series[:-1] for series in sums[key]}):
                counts = accumulate(sums[key][*values, bucket] for bucket in _BUCKETS)
                buckets = list(zip(_BUCKETS, counts, strict=True))
                histogram.add_metric(values, buckets, sums[key][*values, "sum"])
            yield histogram

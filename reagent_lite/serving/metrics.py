"""What the service counts, and its Prometheus text, summed over the workers."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from reagent_lite.serving.counters import Block, Series, totals
from reagent_lite.serving.decider import Decision, Prepared

_BOUNDS = [5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5]
_BUCKETS = [*(str(float(bound)) for bound in _BOUNDS), "+Inf"]
_FEATURE = ["field", "feature"]

# By the name that a series has here: its public name, its labels and its meaning.
_COUNTERS = {
    "decisions": ("decisions", ["model_version"], "Decisions answered."),
    "actions": ("actions", ["action"], "Decisions by action name, or by place among candidates."),
    "feedback": ("feedback", [], "Feedback logged."),
    "errors": ("errors", ["route", "status"], "Requests answered with a 4xx or a 5xx."),
    "missing": ("missing_features", _FEATURE, "Known features that were absent or null."),
    "unseen": ("unseen_categories", _FEATURE, "Categories that training did not see."),
    "out_of_range": ("out_of_range_features", _FEATURE, "Numbers outside the range of training."),
    "unknown": ("unknown_features", ["field"], "Values of features that the model does not know."),
    "unlogged": ("unlogged_features", ["field"], "Unknown values that were left out of the log."),
    "swaps": ("bundle_swaps", ["result"], "New bundles that a worker loaded or refused."),
}
_GAUGES = {
    "model": ("model_workers", ["model_version"], "Workers that serve this model."),
    "refusing": ("bundle_refused_workers", [], "Workers that refuse the bundle now at the path."),
    "log_problem": ("log_failing_workers", ["reason"], "Workers that cannot write the log."),
}
_HISTOGRAMS = {
    "request": ("request_seconds", ["route"], "From a request's headers to its answer."),
    "inference": ("inference_seconds", [], "Scoring and drawing, for requests decided together."),
}


class Histogram:
    def __init__(self, block: Block, *series: str) -> None:
        self._values = block.values
        self._buckets = [block.slot((*series, bucket)) for bucket in _BUCKETS]
        self._sum = block.slot((*series, "sum"))

    def observe(self, seconds: float) -> None:
        self._values[self._buckets[bisect_left(_BOUNDS, seconds)]] += 1
        self._values[self._sum] += seconds


class Metrics(Collector):
    def __init__(self, memory: Sequence[Any], worker: int) -> None:
        self._blocks = [Block(block) for block in memory]
        self._own = self._blocks[worker]
        self._states: dict[str, int] = {}
        for series, slot in self._own.slots().items():
            if series[0] in _GAUGES:  # left by the worker that this one replaces
                self._own.values[slot] = 0
        for series in ("feedback",), ("refusing",), ("swaps", "loaded"), ("swaps", "refused"):
            self._own.slot(series)
        self.inference = Histogram(self._own, "inference")

    def route(self, path: str) -> Histogram:
        return Histogram(self._own, "request", path)

    def add(self, *series: str, amount: int = 1) -> None:
        self._own.values[self._own.slot(series)] += amount

    def count(self, prepared: Sequence[Prepared], decisions: Sequence[Decision]) -> None:
        values, slot = self._own.values, self._own.slot
        values[slot(("decisions", decisions[0]["model_version"]))] += len(decisions)
        if "action_index" in decisions[0]:
            label = "action" if isinstance(decisions[0]["action"], str) else "action_index"
            for decision in decisions:
                values[slot(("actions", str(decision[label])))] += 1
        for one in prepared:
            for oddity in one.oddities:
                values[slot(oddity)] += 1

    def set_state(self, gauge: str, labels: Series | None) -> None:
        """Count this worker under these labels of the gauge, or with None under none."""
        previous = self._states.pop(gauge, None)
        if labels is not None:
            self._states[gauge] = self._own.slot((gauge, *labels))
            self._own.values[self._states[gauge]] = 1
        if previous is not None and previous != self._states.get(gauge):
            self._own.values[previous] = 0

    def log_problem(self) -> str | None:
        """Any worker's, since a probe reaches only one of them."""
        for block in self._blocks:
            for series, slot in block.slots().items():
                if series[0] == "log_problem" and block.values[slot]:
                    return series[1]
        return None

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        sums = totals(self._blocks)
        for kind, table in (CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES):
            for key, (name, labels, meaning) in table.items():
                family = kind(f"reagent_lite_{name}", meaning, labels=labels)
                for values, total in sorted(sums[key].items()):
                    if total or key != "model":
                        family.add_metric(values[: len(labels)], total)
                yield family
        for key, (name, labels, meaning) in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"reagent_lite_{name}", meaning, labels=labels)
            for values in sorted({series[:-1] for series in sums[key]}):
                counts = accumulate(sums[key][*values, bucket] for bucket in _BUCKETS)
                buckets = list(zip(_BUCKETS, counts, strict=True))
                histogram.add_metric(values, buckets, sums[key][*values, "sum"])
            yield histogram

"""The lift by segment: for whom the policy is better, and for whom it is worse.

An episode's segment comes from its first state, which the policy's own actions cannot have moved.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.stats import chi2

from reagent_lite.arrays import Floats, Ints
from reagent_lite.cpe import intervals, subgroups
from reagent_lite.cpe.explanation import shortest_threshold
from reagent_lite.cpe.intervals import Estimate
from reagent_lite.cpe.report import Reason, Segment
from reagent_lite.data.schema import Feature
from reagent_lite.settings import Settings

_DEFAULT_FEATURES = 3
_DEFAULT_VALUES = 8
_NAMED_VALUES = 50
_NUMBERS_AS_VALUES = 8  # a number with more distinct values is cut at its quartiles


@dataclass(frozen=True)
class Population:
    """The scored episodes."""

    features: Sequence[Feature]
    first_values: Callable[[int], Floats]
    """By a feature's index, its values in the first states, encoded but not normalized."""
    sample_weight: Floats
    unit: Ints


@dataclass(frozen=True)
class _Partition:
    feature: str
    labels: list[str]
    group: NDArray[np.int8]
    """[E]: an index into `labels`."""


def lift_by_segment(
    lift: Estimate,
    population: Population,
    drivers: Sequence[str],
    settings: Settings,
    comparisons: int,
) -> list[Segment]:
    """With intervals that hold all at once, and together with those of the other `comparisons`.

    By default the features are those along which the lift differs beyond chance, and then the
    policy's `drivers`. That choice looks at the lifts, so the intervals allow for every segment
    that it might have shown.
    """
    named, least = settings.cpe.segments, settings.gate.min_units
    columns = [(each, index) for index, each in enumerate(population.features) if each.part != "id"]
    if named is not None:  # the name of a time or a list stands for all that is derived from it
        columns = [c for name in dict.fromkeys(named) for c in columns if c[0].logged_name == name]
    partitions = []
    for feature, index in columns:
        most, fewest = (_DEFAULT_VALUES, least) if named is None else (_NAMED_VALUES, 1)
        partition = _partition(feature, population.first_values(index), most, fewest)
        if named is not None or len(partition.labels) > 1:
            partitions.append(partition)
    comparisons *= sum(len(each.labels) for each in partitions)
    if named is None:
        partitions = _most_telling(partitions, lift, population, drivers)

    segments = []
    for partition in partitions:
        for index, label in enumerate(partition.labels):
            members = partition.group == index
            estimate, unit = subgroups.within(
                lift, members, population.sample_weight, population.unit
            )
            found = None
            if unit.max() + 1 >= least:
                found = intervals.interval(estimate, unit, (-np.inf, np.inf), comparisons)
            segments.append(
                Segment(feature=partition.feature, value=label, episodes=len(unit), lift=found)
            )
    return segments


def harmed_segments(segments: list[Segment]) -> list[Reason]:
    """A note on the segment that is most surely worse off, if one is."""
    harmed = [(each.lift, each) for each in segments if each.lift and each.lift.high < 0]
    if not harmed:
        return []
    lift, worst = min(harmed, key=lambda pair: pair[0].high)
    text = (
        f"The policy is worse than the baseline where {worst.feature} is {worst.value} "
        f"({worst.episodes:,} episodes): the lift there is {lift.value:.3g} ({lift.low:.3g} to "
        f"{lift.high:.3g}). Consider keeping the baseline for them."
    )
    return [Reason(code="segment_harmed", text=text)]


def _partition(feature: Feature, column: Floats, most_values: int, fewest: int) -> _Partition:
    """Of the categories, the `most_values` commonest with `fewest` episodes stand alone."""
    known = ~np.isnan(column)
    values, counts = np.unique(column[known], return_counts=True)
    if feature.categories is not None:
        stands_alone = (values != feature.unseen_code) & (counts >= fewest)
        by_count = np.argsort(-counts[stands_alone], kind="stable")
        codes = values[stands_alone][by_count[:most_values]].astype(np.int64)
        labels = [*(feature.categories[code] for code in codes), "(other)"]
        group_of_code = np.full(feature.unseen_code + 1, len(codes))
        group_of_code[codes] = np.arange(len(codes))
        group = group_of_code[np.where(known, column, 0).astype(np.int64)]
    elif len(values) <= _NUMBERS_AS_VALUES:
        labels, group = [f"{value:.15g}" for value in values], np.searchsorted(values, column)
    else:
        quartiles = np.quantile(column[known], [0.25, 0.5, 0.75], method="lower")
        # Where a quarter of the values are the largest, the one below them divides them off.
        quartiles = np.minimum(quartiles, values[-2])
        cuts = sorted({shortest_threshold(column[known], cut, 0.01) for cut in quartiles})
        between = [f"{low:.15g} to {high:.15g}" for low, high in pairwise(cuts)]
        labels = [f"up to {cuts[0]:.15g}", *between, f"above {cuts[-1]:.15g}"]
        group = np.searchsorted(cuts, column)
    group = np.where(known, group, len(labels))
    labels.append("(missing)")
    present, group = np.unique(group, return_inverse=True)
    return _Partition(feature.name, [labels[index] for index in present], group.astype(np.int8))


def _most_telling(
    partitions: list[_Partition], lift: Estimate, population: Population, drivers: Sequence[str]
) -> list[_Partition]:
    scores = subgroups.episode_scores(lift, population.sample_weight)
    level = (1 - intervals.LEVEL) / max(len(partitions), 1)
    rank_of_driver = {name: rank for rank, name in enumerate(drivers)}

    def order(partition: _Partition) -> tuple[int, float]:
        log_p_value = _heterogeneity(scores, population.sample_weight, partition.group)
        if log_p_value < np.log(level):
            return -1, log_p_value
        return rank_of_driver.get(partition.feature, len(drivers)), log_p_value

    return sorted(partitions, key=order)[:_DEFAULT_FEATURES]


def _heterogeneity(scores: Floats, weight: Floats, group: NDArray[np.int8]) -> float:
    """The log p-value of equal means in all groups, by a chi-square test. It only ranks."""
    total = np.bincount(group, weight)
    means = np.bincount(group, weight * scores) / total
    within = np.average((scores - means[group]) ** 2, weights=weight**2)
    between = (means - np.average(scores, weights=weight)) ** 2
    effective_episodes = total**2 / np.bincount(group, weight**2)
    statistic = float(between @ effective_episodes / max(within, 1e-12 * between.max(), 1e-300))
    # Far in the tail the p-value underflows, and there it falls about as exp(-statistic / 2).
    return max(float(chi2.logsf(statistic, len(total) - 1)), -statistic / 2 - len(total))

"""Choosing among policies by their estimated value on validation episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from reagent_lite.arrays import Bools, Ints
from reagent_lite.cpe import estimators
from reagent_lite.cpe.intervals import Estimate, bounds
from reagent_lite.cpe.problem import Policy, pose
from reagent_lite.cpe.propensities import find_propensities, weigh
from reagent_lite.cpe.value_model import fit_values
from reagent_lite.dataset.episodes import Episodes
from reagent_lite.normalization import Normalization
from reagent_lite.settings import Settings

_EVIDENCE = 0.9  # the level of the paired interval that must lie above zero


@dataclass(frozen=True)
class Score:
    value: float | None
    low: float | None
    """The lower end of the 95% interval."""
    paired: tuple[Estimate, Ints] | None = field(default=None, repr=False, compare=False)
    """The estimate by episode, and the episodes' units."""


def score_policies(
    episodes: Episodes,
    scored: Bools,
    policies: Sequence[Policy],
    normalization: Normalization,
    settings: Settings,
) -> list[Score]:
    """Each policy's value on the `scored` episodes, with value models fitted on the others.

    All get one estimator, so that they can be compared. It is weighted DR if the weights are
    sound for all. Otherwise it is DM, corrected by the scored episodes' residuals: uncorrected,
    it would favour the policy that has best learnt the noise of the episodes that both were fitted
    on.
    """
    problem = pose(replace(episodes, metrics={}), scored, policies, normalization, settings)
    if len(problem.scored) == 0:
        return [Score(None, None)] * len(policies)
    weights = []
    logged = episodes.propensity[problem.rows]
    if np.isfinite(logged).all() and (logged != 1).any():  # estimating them is not worth its time
        propensities = find_propensities(problem, settings)
        weights = [w for each in policies if (w := weigh(problem, each, propensities))]
    least = settings.gate.min_effective_sample_size
    weighted = sum(each.effective_sample_size >= least for each in weights) == len(policies)
    used = weights if weighted else [None] * len(policies)
    model = fit_values(problem, problem.policies, used, settings.cpe, settings.seed)
    if model.kind is None:
        return [Score(None, None)] * len(policies)

    scores = []
    for weight, predicted in zip(used, model.predictions, strict=True):
        values = predicted.values()
        if weight is not None:
            estimate = estimators.wdr(weight, problem.signals[problem.rows, 0], values)
        else:
            estimate = estimators.dm(problem.steps, values) + predicted.start_error()
        low = max(bounds(estimate, problem.units)[0], problem.allowed_range()[0])
        known_low = min(low, estimate.value) if np.isfinite(low) else None
        scores.append(Score(estimate.value, known_low, (estimate, problem.units)))
    return scores


def choose(scores: Sequence[Score]) -> int:
    """The first, unless the same episodes show another to be better: then the most surely so."""
    first, margins = scores[0].paired, [0.0]
    if first is not None:
        others = [score.paired for score in scores[1:] if score.paired]
        margins += [bounds(other - first[0], units, _EVIDENCE)[0] for other, units in others]
    return int(np.argmax(margins))

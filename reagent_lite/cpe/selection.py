"""Choosing among policies by their estimated value on validation episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from reagent_lite.arrays import Bools, Ints
from reagent_lite.cpe import estimators
from reagent_lite.cpe.intervals import Estimate, bounds
from reagent_lite.cpe.predictions import Predictions
from reagent_lite.cpe.problem import Policy, pose
from reagent_lite.cpe.propensities import find_propensities, weigh
from reagent_lite.cpe.value_model import fit_values
from reagent_lite.data.episodes import Episodes
from reagent_lite.normalization import Normalization
from reagent_lite.settings import Settings
from reagent_lite.training.recipes import behavior_policy_is_narrow

_EVIDENCE = 0.9  # the level of the paired interval that must lie above zero
_LEAST_SPREAD = 0.25  # of the logger's own, on narrow logs
_BLUR = 0.05  # of the value: the error granted to trees there, for a policy that always departs
_ROUNDING = 1e-4  # of the value: the Bellman equation is solved no more closely


@dataclass(frozen=True)
class Score:
    value: float | None
    low: float | None
    """The lower end of the 95% interval."""
    paired: tuple[Estimate, Ints] | None = field(default=None, repr=False, compare=False)
    """The estimate by episode, and the episodes' units."""
    doubt: float = 0.0
    """An allowance for the model's bias, which `low` has already lost."""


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

    On narrow logs, trees give no score to a policy that crowds into states which the logs barely
    reach. What goes wrong beyond them was never logged, so it would look flawless. The others
    are doubted as far as they depart from the logged actions.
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
    logger = [problem.logger] if not weighted and behavior_policy_is_narrow(episodes) else []
    model = fit_values(
        problem,
        [*problem.policies, *logger],
        [*used, *[None] * len(logger)],
        settings.cpe,
        settings.seed,
    )
    if model.kind is None:
        return [Score(None, None)] * len(policies)

    usual = _spread(model.predictions[-1]) if logger and model.kind == "trees" else 0.0
    scores = []
    for policy, weight, predicted in zip(problem.policies, used, model.predictions, strict=False):
        if usual and _spread(predicted) < _LEAST_SPREAD * usual:
            scores.append(Score(None, None))
            continue
        values = predicted.values()
        if weight is not None:
            estimate = estimators.wdr(weight, problem.signals[problem.rows, 0], values)
        else:
            estimate = estimators.dm(problem.steps, values) + predicted.start_error()
        departs = 1 - policy.multiply(problem.logger).sum() / episodes.rows if usual else 0.0
        doubt = float(_BLUR * departs * abs(estimate.value))
        low = max(bounds(estimate, problem.units)[0] - doubt, problem.allowed_range()[0])
        known_low = min(low, estimate.value) if np.isfinite(low) else None
        scores.append(Score(estimate.value, known_low, (estimate, problem.units), doubt))
    return scores


def _spread(predicted: Predictions) -> float:
    """How many logged rows the policy's value rests on, over how many its next action does.

    The first count falls with rare actions and with rare states, the second only with actions.
    """
    whole, now = (
        visits.sum() ** 2 / ((visits @ visits) or 1.0)
        for visits in (predicted.visits_from_start, predicted.visits_now)
    )
    return float(whole / (now or 1.0))


def choose(scores: Sequence[Score]) -> int:
    """The first, unless the same episodes show another to be better: then the most surely so."""
    first, margins = scores[0].paired, np.zeros(len(scores))
    for place, score in enumerate(scores[1:], 1):
        if first and score.paired:
            gain = bounds(score.paired[0] - first[0], first[1], _EVIDENCE)[0]
            margins[place] = gain - score.doubt - _ROUNDING * abs(first[0].value)
    return int(np.argmax(margins))

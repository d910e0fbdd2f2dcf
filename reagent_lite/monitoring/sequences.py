"""Intervals and tests that stay valid however often they are looked at.

Each rests on a likelihood ratio that is mixed over the sizes that an effect might have. Without an
effect it is a martingale, so by Ville's inequality it ever reaches 1 / alpha with a chance of at
most alpha (Robbins 1970). With an estimated variance this holds asymptotically (Waudby-Smith et
al., "Time-uniform central limit theory and asymptotic confidence sequences").
"""

import math

import numpy as np

from reagent_lite.arrays import Floats, Ints

ALPHA = 0.05
"""The chance that an interval ever misses the truth, half of it on each side."""

# One normal mixture is tight only for samples of about ten times its precision. Three of them stay
# within 3.3 to 3.5 standard errors from a hundred decisions to millions, so nothing is tuned to the
# data or to a planned sample size.
_PRECISIONS = np.array([10.0, 1e3, 1e5])
_MIXTURE_WEIGHTS = np.array([0.45, 0.35, 0.2])
_LOG_ODDS_SHIFTS = np.concatenate([-np.geomspace(0.005, 5, 20), np.geomspace(0.005, 5, 20)])


def critical_value(information: float, alpha: float = ALPHA) -> float:
    """The half-width of the confidence sequence in standard errors, where a fixed test has 1.96.

    Args:
        information: The sum over decisions of p (1 - p), where p is the chance of the candidate.
        alpha: The chance that the sequence ever misses.
    """
    ratio = information / _PRECISIONS
    slopes = ratio / (1 + ratio) / 2
    offsets = np.log(alpha * _MIXTURE_WEIGHTS) - np.log1p(ratio) / 2
    # Newton's method on the log of the mixture, which is convex in the square. It starts where one
    # component alone reaches 1 / alpha, and so comes down to the root from above.
    square = float(np.min(-offsets / slopes))
    for _ in range(5):
        terms = np.exp(offsets + slopes * square)
        square -= math.log(terms.sum()) * terms.sum() / (terms @ slopes)
    return math.sqrt(square)


def sample_ratio_p_value(units: Ints, candidates: Ints, probability: Floats) -> float:
    """An always-valid p-value that each stratum's units got the candidate with this probability.

    It is exact, also for a handful of candidates. The alternatives shift the log odds, either of
    all strata alike or of each on its own.
    """
    shift = _LOG_ODDS_SHIFTS[:, None]
    log_ratios = candidates * shift - units * np.log1p(probability * np.expm1(shift))
    shifts = math.log(len(shift))
    alike = np.logaddexp.reduce(log_ratios.sum(axis=1)) - shifts
    apart = np.sum(np.logaddexp.reduce(log_ratios, axis=0) - shifts)
    return math.exp(min(math.log(2) - np.logaddexp(alike, apart), 0.0))

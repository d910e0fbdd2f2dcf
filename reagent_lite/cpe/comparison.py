"""Several candidates' assessments on the same episodes, ranked into one report."""

from collections.abc import Iterable

import numpy as np

from reagent_lite.cpe import intervals
from reagent_lite.cpe.assess import Assessment
from reagent_lite.cpe.report import Comparison, Interval

# These force `hold` but cast no doubt on the policy's own estimate.
_ABOUT_THE_LIFT = {"lift_uncertain", "guardrail", "mixed_loggers"}


def rank(assessments: Iterable[Assessment]) -> Comparison:
    """Best first: by verdict, then those that fail no check, then by the estimated lift."""
    ranked = sorted(assessments, key=_rank_key)
    best = ranked[0]
    # The best was picked after seeing the estimates, so any pair might have been reported.
    pairs = len(ranked) * (len(ranked) - 1) // 2
    return Comparison(
        **dict(best.report),
        best=str(best.report.policy_name),
        candidates={str(each.report.policy_name): each.report for each in ranked},
        against_best={str(each.report.policy_name): _gap(each, best, pairs) for each in ranked[1:]},
    )


def _is_reliable(assessment: Assessment) -> bool:
    return all(each.code in _ABOUT_THE_LIFT for each in assessment.report.reasons if each.blocks)


def _rank_key(assessment: Assessment) -> tuple[int, bool, float]:
    report = assessment.report
    verdict = ("ship", "hold", "reject").index(report.verdict)
    return verdict, not _is_reliable(assessment), -report.lift.value if report.lift else np.inf


def _gap(other: Assessment, best: Assessment, pairs: int) -> Interval | None:
    if not (other.headline and best.headline and _is_reliable(other) and _is_reliable(best)):
        return None
    gap = intervals.difference(other.headline, best.headline)
    return intervals.interval(gap, best.unit, (-np.inf, np.inf), pairs)

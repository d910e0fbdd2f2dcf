"""Finding a reward far outside the rest, such as a timestamp that was sent by mistake."""

from collections.abc import Sequence
from typing import NamedTuple

from reagent_lite.timeline.decisions import metric_columns
from reagent_lite.timeline.dialect import double
from reagent_lite.timeline.engine import Engine, Positions
from reagent_lite.timeline.ingest.plan import Plan

# An outlier is told by the gap below it, since a heavy tail has large values but no gap: even with
# a Pareto index of 1, the largest value is 500 times the second in only 1 of 500 data sets.
_GAP, _RARE = 500, 0.001
_HUGE_GAP, _FEW = 1e6, 0.05
_ENOUGH_OTHERS = 10


class Decade(NamedTuple):
    """The rewards, other than 0, whose sizes lie between two powers of ten."""

    rows: int
    smallest_size: float
    largest_size: float
    low: float
    high: float


def outlier_warning(
    engine: Engine, plan: Plan, positions: Positions, decades: Sequence[Decade], rows: int
) -> str | None:
    """A warning that names the most extreme reward, if it is an outlier among `rows` rewards."""
    decades = sorted(decades, key=lambda decade: decade.smallest_size)
    start = next((n for n in range(len(decades)) if _are_outliers(decades, n, rows)), None)
    if start is None:
        return None
    others, outliers = decades[:start], decades[start:]
    low = min([0.0, *(decade.low for decade in others)])
    high = max([0.0, *(decade.high for decade in others)])
    bounds = plan.settings.reward
    extremes = {}  # a side that the user has bounded is as they want it
    if (highest := max(decade.high for decade in outliers)) > high and bounds.high is None:
        extremes["reward.high"] = highest
    if (lowest := min(decade.low for decade in outliers)) < low and bounds.low is None:
        extremes["reward.low"] = lowest
    if not extremes:
        return None
    reward = max(extremes.values(), key=abs)
    where = positions.locate(_position_of(engine, plan, reward))
    count = sum(decade.rows for decade in outliers)
    company = f", as are {count - 1:,} more" if count > 1 else ""
    return (
        f"{where}: the reward {reward:.15g} is far outside the rest"
        f"{company}. The rest lie between {low:.4g} and {high:.4g}, so it can decide the policy "
        f"and its evaluation alone. If it is a mistake, mend the row, or set "
        f"{' and '.join(extremes)} to the limit of a real reward."
    )


def _are_outliers(decades: Sequence[Decade], start: int, rows: int) -> bool:
    """Whether the rewards in `decades[start:]` are few, and far from all the others."""
    far = sum(decade.rows for decade in decades[start:])
    others = sum(decade.rows for decade in decades[:start])
    # Zeros have no scale, and beside nothing but zeros a rare click or purchase is ordinary.
    gap = decades[start].smallest_size / (decades[start - 1].largest_size if start else 1)
    if gap >= _HUGE_GAP:
        return far < rows and far <= max(1, _FEW * rows)
    return gap >= _GAP and others >= _ENOUGH_OTHERS and far <= max(1, _RARE * others)


def _position_of(engine: Engine, plan: Plan, reward: float) -> int:
    """The row of the logs, or of the feedback, that gave most of this reward."""
    metrics = metric_columns(plan)
    weights = plan.settings.reward.weights or {"": 1}
    terms = (f"abs({metrics.get(name, '_reward')} * {double(w)})" for name, w in weights.items())
    size = f"greatest({double(0)}, {', '.join(terms)})"
    keys = "mdp_id, decision_id" if plan.has_feedback else "mdp_id"
    found = f"""
        (SELECT {keys} FROM transitions WHERE reward = {double(reward)} ORDER BY {keys} LIMIT 1)"""
    rows = f"SELECT _position, {size} AS size FROM decisions JOIN {found} USING (mdp_id)"
    if plan.has_feedback:
        rows += (
            f" UNION ALL SELECT _position, {size} FROM feedback JOIN {found} USING (decision_id)"
        )
    [(position,)] = engine.query(
        f"SELECT _position FROM ({rows}) ORDER BY size DESC, _position LIMIT 1"
    )
    return int(position)

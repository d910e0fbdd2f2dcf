"""The checks of a typed row, in SQL that both engines run.

Values that could not be read at all are already in the row's `_problem`.
"""

from reagent_lite.timeline.dialect import Dialect, case, double, finite
from reagent_lite.timeline.ingest.plan import Plan
from reagent_lite.timeline.problems import Check, record

# float32 arithmetic can put a certainty just above 1, and rounding can move a sum.
_ONE = 1 + 1e-6
_SUM_TOLERANCE = 0.05
_ROUNDING = 0.02  # so that a logged 0.33 agrees with a stated third
_ACTS = "action IS NOT NULL"


class _Checks:
    def __init__(self, sql: Dialect) -> None:
        self._sql = sql
        self._branches = [("_problem IS NOT NULL", "_problem")]

    def add(self, fails: str, check: Check, column: str, value: str = "NULL") -> None:
        self._branches.append((fails, record(self._sql, check, column, value)))

    def require(self, column: str) -> None:
        self.add(f"{column} IS NULL", "missing_value", column)

    def first_failed(self) -> str:
        return case(*self._branches)


def checked(plan: Plan, sql: Dialect) -> dict[str, str]:
    """For a SELECT on the typed decisions: `_problem`, and the action's columns made whole."""
    settings, checks = plan.settings, _Checks(sql)
    if not settings.one_step:
        checks.require("mdp_id")
        checks.require("sequence_number")
    needs_time = settings.feedback.window or settings.episodes.idle_timeout
    if plan.has("timestamp") and (needs_time or settings.logs.time_diff_from == "timestamp"):
        checks.require("timestamp")
    elif needs_time:
        checks.add("sequence_number IS NULL", "missing_value", "timestamp")
    if settings.logs.ds_start or settings.logs.ds_end:
        checks.require("ds")

    if plan.action_kind == "continuous":
        columns = _continuous(plan, sql, checks)
    else:
        columns = _among_candidates(plan, sql, checks)

    weights = settings.reward.weights
    from_metrics = weights and ("reward" not in weights or "reward" in plan.metrics)
    if not plan.late_rewards and not from_metrics:
        checks.add(f"{_ACTS} AND reward IS NULL", "not_finite", "reward")
    _check_amounts(plan, checks)
    if plan.has("weight"):
        is_sound = f"coalesce(weight > 0 AND {finite('weight')}, false)"
        checks.add(f"{_ACTS} AND NOT {is_sound}", "bad_weight", "weight", "weight")
    return columns | {"_problem": checks.first_failed()}


def checked_feedback(plan: Plan, sql: Dialect) -> dict[str, str]:
    """`_problem` for a SELECT on the typed feedback."""
    checks = _Checks(sql)
    checks.require("decision_id")
    _check_amounts(plan, checks)
    return {"_problem": checks.first_failed()}


def _check_amounts(plan: Plan, checks: _Checks) -> None:
    checks.add(f"NOT {finite('reward')}", "not_finite", "reward", "reward")
    for index, name in enumerate(plan.metrics):
        value = f"_metric{index}"
        checks.add(f"NOT {finite(value)}", "not_finite", f"metrics.{name}", value)


def _continuous(plan: Plan, sql: Dialect, checks: _Checks) -> dict[str, str]:
    for index, name in enumerate(plan.action_features):
        value = sql.field("action", index, name)
        fails = f"{_ACTS} AND NOT coalesce({finite(value)}, false)"
        checks.add(fails, "not_finite", f"action.{name}", value)
    density = _or_stated(plan, checks, "action_probability")
    fails = f"{_ACTS} AND NOT ({density} > 0 AND {finite(density)})"
    checks.add(fails, "bad_density", "action_probability", density)
    return {"action_probability": density, "_no_candidates": "false"}


def _among_candidates(plan: Plan, sql: Dialect, checks: _Checks) -> dict[str, str]:
    """A discrete or parametric action: its candidates, its index among them, its probability."""
    columns = {"action_index": "action_index", "_no_candidates": "false"}
    if plan.has("possible_actions"):
        columns = _candidates(plan, sql, checks)
    probability = "action_probability"
    if plan.has("action_probabilities"):
        columns["action_probabilities"] = _distribution(plan, sql, checks)
        listed = sql.item("action_probabilities", f"({columns['action_index']})")
        probability = f"coalesce(action_probability, {listed})"
    probability = _or_stated(plan, checks, probability)
    fails = f"{_ACTS} AND NOT ({probability} > 0 AND {probability} <= {double(_ONE)})"
    checks.add(fails, "bad_probability", "action_probability", probability)
    columns["action_probability"] = case((f"{probability} > 1", double(1)), otherwise=probability)
    return columns


def _or_stated(plan: Plan, checks: _Checks, logged: str) -> str:
    """The logged probability, or the one that the settings state and the logs do not deny."""
    stated = plan.settings.logs.action_probability
    if stated is None:
        return logged
    differs = f"{_ACTS} AND abs({logged} - {double(stated)}) > {double(_ROUNDING * stated)}"
    checks.add(differs, "other_probability", "action_probability", logged)
    return double(stated)


def _candidates(plan: Plan, sql: Dialect, checks: _Checks) -> dict[str, str]:
    role = "possible_actions"
    size = sql.size(role)
    has_any, found = f"{size} > 0", sql.index_of(role, "action")
    shown = "action"
    if plan.action_kind == "discrete":
        # The filter leaves out an empty item, and `array_distinct` a repeated one.
        different = sql.size(f"array_distinct({sql.where(role, 'x IS NOT NULL')})")
        checks.add(f"{different} < {size}", "bad_possible_actions", role, role)
    else:
        pairs = (
            f"{sql.text(name + '=')} || CAST({sql.field('action', index, name)} AS STRING)"
            for index, name in enumerate(list(plan.action_features)[:10])
        )
        shown = f"concat_ws(', ', {', '.join(pairs)})"
    checks.add(f"{_ACTS} AND {has_any} AND {found} IS NULL", "action_not_possible", "action", shown)
    is_other = f"{sql.item(role, 'action_index')} IS DISTINCT FROM action"
    fails = f"{_ACTS} AND {has_any} AND action_index IS NOT NULL AND {is_other}"
    checks.add(fails, "bad_action_index", "action_index", "action_index")

    # ReAgent empties the list on an episode's last row. Anywhere else that is a mistake.
    index = case((_ACTS, f"CAST(coalesce(action_index, {found}) AS BIGINT)"))
    if plan.action_kind == "discrete":
        return {
            role: case((has_any, role)),
            "action_index": index,
            "_no_candidates": f"coalesce({size} = 0, false)",
        }
    return {
        role: case((has_any, role), (_ACTS, sql.array(["action"]))),
        "action_index": case((has_any, index), (_ACTS, "CAST(0 AS BIGINT)")),
        "_no_candidates": f"NOT coalesce({has_any}, false)",
    }


def _distribution(plan: Plan, sql: Dialect, checks: _Checks) -> str:
    role = "action_probabilities"
    has_any = f"{sql.size(role)} > 0"
    outside = sql.where(role, f"NOT coalesce(x >= 0 AND x <= {double(_ONE)}, false)")
    faults = [f"{sql.size(outside)} > 0", f"abs({sql.total(role)} - 1) > {double(_SUM_TOLERANCE)}"]
    if plan.has("possible_actions"):
        faults.append(f"nullif({sql.size('possible_actions')}, 0) <> {sql.size(role)}")
    checks.add(f"{_ACTS} AND {has_any} AND ({' OR '.join(faults)})", "bad_distribution", role, role)
    return case((has_any, role))

"""Putting the SQL of the whole job together."""

from collections.abc import Collection, Mapping

from reagent_lite.timeline import episodes
from reagent_lite.timeline.conform import PRIME, Conformed, as_integer, extra_names
from reagent_lite.timeline.engine import Output, Program, Step
from reagent_lite.timeline.episodes import Clock
from reagent_lite.timeline.feedback import metric_columns, reward_steps
from reagent_lite.timeline.plan import Plan
from reagent_lite.timeline.problems import SEPARATOR
from reagent_lite.timeline.sql import case

KEPT = "_acts AND _bad IS NULL"
_AS_LOGGED = ("action_index", "action_probabilities", "unit_id", "model_version", "decision_id")


def first_problem(column: str) -> str:
    """An aggregate: the position and the failed check of the first row that fails one."""
    found = f"lpad(CAST(_position AS STRING), 18, '0') || '{SEPARATOR}' || {column}"
    return f"min({case((f'{column} IS NOT NULL', found))})"


def assemble(plan: Plan, clock: Clock, decisions: list[Conformed], feedback: list[str]) -> Program:
    columns = decisions[0].columns
    steps = [
        *reward_steps(plan, clock.as_of),
        episodes.screen(plan, clock, columns),
        episodes.link(plan, clock, columns),
        Step("marked", episodes.mark(plan, clock, columns), _tallies(plan, clock, columns)),
    ]
    transitions = _transitions(plan, columns)
    state, action = list(plan.state), list(plan.action_features)
    field_names = {"state_features": state, "next_state_features": state, "metrics": plan.metrics}
    offers = ("action", "next_action", "possible_actions", "possible_next_actions")
    setting_aside = plan.settings.logs.bad_episodes == "set_aside"
    return Program(
        decisions=[(part, each.sql) for part, each in zip(plan.parts, decisions, strict=True)],
        feedback=list(zip(plan.feedback, feedback, strict=True)),
        steps=steps,
        transitions=Output(transitions, KEPT),
        set_aside=_set_aside(transitions) if setting_aside else None,
        field_names=field_names | dict.fromkeys(offers if action else (), action),
    )


def _transitions(plan: Plan, columns: Collection[str]) -> dict[str, str]:
    names = ["mdp_id", "sequence_number", "sequence_number_ordinal", "state_features", "action"]
    names += ["reward", "action_probability", "next_state_features", "next_action", "time_diff"]
    names += ["terminal", "truncated", "began_earlier"]
    names += ["possible_actions", "possible_next_actions"] * ("possible_actions" in columns)
    names += [name for name in (*_AS_LOGGED, "timestamp", "ds") if name in columns]
    output = {name: name for name in names}
    for name in ["sequence_number"] * plan.timed + ["timestamp"] * ("timestamp" in columns):
        output[name] = plan.sql.moment(name)
    if plan.metrics:
        paid = {name: f"_paid{column}" for name, column in metric_columns(plan).items()}
        output["metrics"] = plan.sql.struct(paid)
    return output | extra_names(plan)


def _set_aside(transitions: Mapping[str, str]) -> Output:
    def piece(column: str, number: int) -> str:
        return f"split_part({column}, '{SEPARATOR}', {number})"

    columns = {"file": "_file", "row": "_row", "reason": piece("coalesce(_failed, _bad)", 1)}
    columns["column"] = piece("_failed", 2)
    columns["value"] = case(("_conflict IS NULL", piece("_failed", 3)))
    logged = (
        "mdp_id",
        "sequence_number",
        "state_features",
        "action",
        "reward",
        "action_probability",
    )
    return Output(columns | {name: transitions[name] for name in logged}, "_bad IS NOT NULL")


def _tallies(plan: Plan, clock: Clock, columns: Collection[str]) -> dict[str, str]:
    among_kept = {
        "transitions": "true",
        "terminal": "terminal",
        "truncated": "truncated",
        "began_earlier": "_last AND began_earlier",
        "no_probability": "action_probability IS NULL",
        "certain": "action_probability = 1",
        "no_state": "NOT _has_state",
        "defaulted": "_defaulted",
        "replaced": "_replaced",
        "backwards": "time_diff < 0",
    }
    if "_own_next_sum" in columns:
        differs = "abs(_own_next_sum - _next_sum) > 1e-5 * (1 + abs(_next_sum))"
        among_kept["other_next_state"] = f"_next_acts AND {differs}"
    for name, condition, _ in episodes.ending_rules(plan, clock, columns):
        if condition != "false":
            among_kept[f"endings.{name}"] = f"_ending = '{name}'"
    tallies = {name: f"count_if({KEPT} AND {when})" for name, when in among_kept.items()}
    flags = "CAST(terminal AS INT) + 2 * CAST(began_earlier AS INT)"
    mixed = f"_digest * (1 + {as_integer('reward')} % 16777213 * 4 + {flags}) % {PRIME}"
    return tallies | {
        "not_kept.final_state": "count_if(NOT _acts AND _bad IS NULL)",
        "not_kept.set_aside": "count_if(_bad IS NOT NULL)",
        "final_reward": "count_if(NOT _acts AND _bad IS NULL AND NOT _defaulted AND reward <> 0)",
        "bad": "count_if(_failed IS NOT NULL)",
        "first_problem": first_problem("_failed"),
        "reward_min": f"min({case((KEPT, 'reward'))})",
        "reward_max": f"max({case((KEPT, 'reward'))})",
        "content": f"sum({case((KEPT, mixed))})",
    }

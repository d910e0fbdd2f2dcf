"""What the job found: the manifest, its warnings, and the lines that the user sees."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from reagent_lite import console
from reagent_lite.errors import InputError
from reagent_lite.timeline.engine import SET_ASIDE_FILE, Engine
from reagent_lite.timeline.episodes import Clock
from reagent_lite.timeline.limits import MAX_ACTIONS
from reagent_lite.timeline.manifest import Counts, Manifest, TableSchema, timeline_settings
from reagent_lite.timeline.plan import Plan

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_SUMMARY_ROWS = 30 * MAX_ACTIONS
_CONTINUOUS = "If the action is an amount, give it as a list: columns.action=[NAME]."
_WORDS = {
    "final_state": "only carry a final state",
    "repeat": "repeat another exactly",
    "retry": "are a client's retries",
    "outside_ds_range": "are outside the ds range",
    "held_back": "are too young for feedback.window",
    "after_the_end": "follow feedback that ended their episode",
    "torn_line": "are a torn last line",
    "set_aside": "are in episodes that were set aside",
    "said_terminal": "terminal as logged",
    "one_step": "terminal by one_step",
    "max_steps": "truncated at episodes.max_steps",
    "past_ds_range": "truncated by the ds range",
    "past_window": "truncated by feedback.window",
    "idle_timeout": "terminal by episodes.idle_timeout",
    "said_not_terminal": "truncated as logged",
    "assumed": "assumed to be {end}, since the logs do not say (episodes.end)",
}


def group_of(tallies: Mapping[str, Any], prefix: str) -> dict[str, int]:
    """The counts named prefix.something that are not 0."""
    names = (name for name in tallies if name.startswith(f"{prefix}.") and tallies[name])
    return {name.partition(".")[2]: int(tallies[name]) for name in names}


def summarize(
    engine: Engine, plan: Plan, clock: Clock, tallies: Mapping[str, Any], files: list[str]
) -> Manifest:
    counts = Counts(
        rows_read=tallies["rows_read"],
        transitions=tallies["transitions"],
        episodes=tallies["terminal"] + tallies["truncated"],
        terminal=tallies["terminal"],
        truncated=tallies["truncated"],
        not_kept=group_of(tallies, "not_kept"),
        endings=group_of(tallies, "endings"),
        began_earlier=tallies["began_earlier"],
        feedback=group_of(tallies, "feedback"),
        without_feedback=tallies["defaulted"],
    )
    if tallies["bad"]:
        query = "SELECT reason, count(*) FROM written WHERE written.column IS NOT NULL GROUP BY 1"
        failed = engine.query_output([SET_ASIDE_FILE], query)
        counts.set_aside = dict(sorted(failed))
    if not math.isfinite(tallies["reward_min"] - tallies["reward_max"]):
        raise InputError("The rewards overflow when they are added up. Scale them down.")
    if plan.feedback:
        _check_decision_ids(engine, files)
    actions, lengths = _actions_and_lengths(engine, plan, files)
    table = TableSchema(
        action_kind=plan.action_kind,
        state_features=plan.state,
        action_features=plan.action_features,
        actions=actions,
        metrics=plan.metrics,
    )
    schema = table.model_dump_json(exclude=None if table.weighted else {"weighted"})
    content = f"{schema}{counts.transitions},{int(tallies['content'])}"
    as_of = clock.as_of if plan.settings.feedback.window or plan.settings.feedback.as_of else None
    return Manifest(
        table=table,
        counts=counts,
        warnings=[*plan.warnings, *_warnings(plan, table, counts, tallies, lengths)],
        fingerprint=hashlib.sha256(content.encode()).hexdigest()[:16],
        time_kind="seconds" if plan.timed or clock.by_timestamp else "steps",
        reward_min=tallies["reward_min"],
        reward_max=tallies["reward_max"],
        as_of=None if as_of is None else EPOCH + timedelta(microseconds=as_of),
        settings=timeline_settings(plan.settings),
        files=files,
    )


def _check_decision_ids(engine: Engine, files: Sequence[str]) -> None:
    query = (
        "SELECT decision_id, min(mdp_id), max(mdp_id) FROM written WHERE decision_id IS NOT NULL "
        "GROUP BY 1 HAVING count(*) > 1 ORDER BY 1 LIMIT 1"
    )
    for decision, first, last in engine.query_output(files, query):
        where = (
            f"the episode {first!r}" if first == last else f"the episodes {first!r} and {last!r}"
        )
        raise InputError(
            f"Different decisions in {where} have the decision_id {decision!r}, so its feedback "
            "would count more than once. Give each decision an id of its own."
        )


def _actions_and_lengths(
    engine: Engine, plan: Plan, files: Sequence[str]
) -> tuple[list[str], dict[int, int]]:
    """The names of the actions, and how many episodes there are of each length."""
    sql, discrete = engine.sql, plan.action_kind == "discrete"
    length = "CASE WHEN terminal OR truncated THEN sequence_number_ordinal END"
    name = "action" if discrete else "CAST(NULL AS STRING)"
    query = f"SELECT {name}, {length}, count(*) FROM written GROUP BY 1, 2"
    if discrete and plan.has("possible_actions"):
        after = "CASE WHEN terminal OR truncated THEN possible_next_actions END"
        lists = f"SELECT DISTINCT possible_actions AS here, {after} AS there FROM written"
        both = f"SELECT {sql.explode(sql.array(['here', 'there']))} AS offers FROM ({lists})"
        offered = f"SELECT {sql.explode('offers')} AS name FROM ({both})"
        query += f" UNION ALL SELECT DISTINCT name, NULL, 0 FROM ({offered})"
    rows = engine.query_output(files, f"{query} LIMIT {_MAX_SUMMARY_ROWS}")
    actions = sorted({name for name, _, _ in rows if name is not None})
    if len(actions) > MAX_ACTIONS or len(rows) == _MAX_SUMMARY_ROWS:
        raise InputError(f"There are more than the limit of {MAX_ACTIONS:,} actions. {_CONTINUOUS}")
    lengths: Counter[int] = Counter()
    for _, steps, count in rows:
        if steps is not None:
            lengths[steps] += count
    return actions, lengths


def _warnings(
    plan: Plan,
    table: TableSchema,
    counts: Counts,
    tallies: Mapping[str, Any],
    lengths: Mapping[int, int],
) -> Iterator[str]:
    rules, total = plan.settings.episodes, counts.transitions
    longest = max(lengths)
    many = lengths[longest] >= max(2, counts.episodes / 20) and longest > 1
    if many and counts.endings.get("assumed") and rules.end == "terminal" and not rules.max_steps:
        yield (
            f"{lengths[longest]:,} of {counts.episodes:,} episodes have the greatest length, "
            f"{longest:,}, and were assumed to be terminal. If that is a time-out, set "
            f"episodes.max_steps={longest}."
        )
    if rules.max_steps and longest > rules.max_steps:
        yield f"The longest episode has {longest:,} actions, more than episodes.max_steps."
    if counts.set_aside:
        reasons = ", ".join(f"{count:,} {name}" for name, count in counts.set_aside.items())
        yield (
            f"{counts.not_kept['set_aside']:,} rows were set aside in {SET_ASIDE_FILE}, as whole "
            f"episodes, for these rows: {reasons}."
        )
    if tallies["certain"] == total and (len(table.actions) > 1 or table.action_features):
        yield (
            "Every action_probability is 1. Unless the logging policy never explored, that is a "
            "placeholder and no propensity."
        )
    fractions = [name for name in table.actions if "." in name and _is_number(name)]
    if len(fractions) > max(20, len(table.actions) / 2):
        yield f"Each of {len(table.actions):,} numbers is an action of its own. {_CONTINUOUS}"
    if plan.late_rewards and counts.without_feedback == total:
        yield "No decision has feedback, so every reward is feedback.default_reward."
    if counts.not_kept.get("retry", 0) > counts.rows_read / 10:
        yield (
            f"{counts.not_kept['retry']:,} decisions share an mdp_id and a sequence_number with "
            "another, and were dropped as retries. Check that sequence_number tells steps apart."
        )
    partly = tallies["no_probability"] if tallies["no_probability"] < total else 0
    for number, text in (
        (partly, "transitions have no action_probability, though others have one"),
        (tallies["no_state"], "transitions have no state feature at all"),
        (tallies["backwards"], "transitions have a negative time_diff: timestamp runs backwards"),
        (tallies["replaced"], "decisions had a reward of their own, which feedback replaced"),
        (tallies["final_reward"], "last rows have a reward but no action; it is not counted"),
        (
            tallies.get("other_next_state"),
            "rows have next_state_features that differ from the next row's state, which is what "
            "is used. Are rows missing from their episodes?",
        ),
        (counts.not_kept.get("after_the_end"), f"decisions {_WORDS['after_the_end']}"),
        (counts.feedback.get("without_decision"), "rows of feedback match no decision_id"),
        (
            counts.feedback.get("unreadable"),
            "rows of feedback are unreadable or have no decision_id",
        ),
    ):
        if number:
            yield f"{number:,} {text}{'' if text.endswith('?') else '.'}"


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def reasons(numbers: Mapping[str, int], end: str = "") -> str:
    return "; ".join(f"{n:,} {_WORDS[name].format(end=end)}" for name, n in numbers.items())


def show(manifest: Manifest) -> None:
    counts = manifest.counts
    console.note(
        f"Read {counts.rows_read:,} rows: {counts.transitions:,} transitions in "
        f"{counts.episodes:,} episodes ({counts.terminal:,} terminal, "
        f"{counts.truncated:,} truncated)."
    )
    console.note(f"Episodes: {reasons(counts.endings, manifest.settings['episodes.end'])}.")
    if counts.began_earlier:
        console.note(f"{counts.began_earlier:,} episodes began before the rows that were kept.")
    if counts.not_kept:
        console.note(f"Rows that are no transition: {reasons(counts.not_kept)}.")
    if counts.feedback:
        fates = ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in counts.feedback.items())
        console.note(f"Feedback: {fates}. {counts.without_feedback:,} decisions have none.")
    for warning in manifest.warnings:
        console.warn(warning)

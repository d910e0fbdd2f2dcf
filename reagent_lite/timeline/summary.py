"""What the job found: the manifest, its warnings, and the lines that the user sees."""

import hashlib
import logging
import math
import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from reagent_lite.data.delays import REWARD
from reagent_lite.data.items import MAX_ITEMS, ItemTable
from reagent_lite.errors import InputError
from reagent_lite.timeline.delays import has_delays, measure_delays
from reagent_lite.timeline.engine import SET_ASIDE_FILE, Engine, Positions
from reagent_lite.timeline.episodes import Clock
from reagent_lite.timeline.ingest.columns import MAX_ACTIONS
from reagent_lite.timeline.ingest.plan import Plan
from reagent_lite.timeline.items import with_items
from reagent_lite.timeline.manifest import (
    ENDINGS,
    NOT_KEPT,
    Counts,
    Manifest,
    TableSchema,
    timeline_settings,
)
from reagent_lite.timeline.outliers import Decade, outlier_warning
from reagent_lite.timeline.problems import similar_actions

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_CONTINUOUS = "If the action is an amount, give it as a list: columns.action=[NAME]."

_log = logging.getLogger(__name__)


def summarize(
    engine: Engine,
    plan: Plan,
    positions: Positions,
    clock: Clock,
    tallies: Mapping[str, Any],
    files: list[str],
    items: ItemTable | None,
) -> Manifest:
    if not math.isfinite(tallies["reward_min"] - tallies["reward_max"]):
        raise InputError("The rewards overflow when they are added up. Scale them down.")
    shared_id = _check_decision_ids(engine, plan)
    counts = _counts(engine, tallies)
    actions, lengths, decades = _distributions(engine, plan, MAX_ITEMS if items else MAX_ACTIONS)
    table = TableSchema(
        action_kind=plan.action_kind,
        state_features=plan.state,
        action_features=plan.action_features,
        actions=actions,
        metrics=plan.metrics,
        weighted=plan.has("weight"),
        decimal_comma=plan.decimal_comma,
        times=sorted(plan.times),
        id_lists=sorted(plan.id_lists),
    )
    if items:
        table, actions = with_items(table, items, plan, engine), []
    outlier = outlier_warning(engine, plan, positions, decades, counts.transitions)
    as_of = None if clock.as_of is None else EPOCH + timedelta(microseconds=clock.as_of)
    delays = None
    late: list[str] = []
    if as_of and has_delays(plan):
        delays, late = measure_delays(engine, plan, as_of, len(actions), counts)
    warnings = [
        *plan.warnings,
        *similar_actions(actions),
        *_episode_warnings(plan, counts, lengths),
        *_row_warnings(plan, table, counts, tallies),
        *filter(None, [shared_id, outlier]),
        *late,
    ]
    # Runs store the fingerprint, so a key that the schema gained counts only where it is used.
    unused = {"decimal_comma", "times"}
    unused |= {
        key
        for key in ("weighted", "id_lists", "item_key", "items_checksum")
        if not getattr(table, key)
    }
    schema = table.model_dump_json(exclude=unused)
    content = f"{schema}{counts.transitions},{int(tallies['content'])}"
    return Manifest(
        format_version=table.format_version,
        table=table,
        counts=counts,
        warnings=warnings,
        fingerprint=hashlib.sha256(content.encode()).hexdigest()[:16],
        time_kind="seconds" if plan.timed or clock.by_timestamp else "steps",
        reward_min=tallies["reward_min"],
        reward_max=tallies["reward_max"],
        as_of=as_of if plan.settings.feedback.window or plan.settings.feedback.as_of else None,
        feedback_delays=delays,
        settings=timeline_settings(plan.settings),
        files=files,
    )


def counts_under(tallies: Mapping[str, Any], prefix: str) -> dict[str, int]:
    """The tallies named `prefix.NAME` that are not 0, by NAME."""
    names = (name for name in tallies if name.startswith(f"{prefix}.") and tallies[name])
    return {name.partition(".")[2]: int(tallies[name]) for name in names}


def _counts(engine: Engine, tallies: Mapping[str, Any]) -> Counts:
    feedback = counts_under(tallies, "feedback")
    accounted_for = sum(rows for fate, rows in feedback.items() if fate != "rows_read")
    if feedback.get("rows_read", 0) > accounted_for:
        feedback["without_decision"] = feedback["rows_read"] - accounted_for
    failed = []
    if tallies["bad"]:
        failed = engine.query(
            "SELECT reason, count(*) FROM set_aside WHERE set_aside.column IS NOT NULL GROUP BY 1"
        )
    return Counts(
        rows_read=tallies["rows_read"],
        transitions=tallies["transitions"],
        episodes=tallies["terminal"] + tallies["truncated"],
        terminal=tallies["terminal"],
        truncated=tallies["truncated"],
        not_kept=counts_under(tallies, "not_kept"),
        endings=counts_under(tallies, "endings"),
        set_aside=dict(sorted(failed)),
        began_earlier=tallies["began_earlier"],
        feedback=feedback,
        without_feedback=tallies["defaulted"],
    )


def _check_decision_ids(engine: Engine, plan: Plan) -> str | None:
    """Refuse different steps that share an id where it does harm, and otherwise give a warning."""
    if not plan.has("decision_id") or (plan.settings.one_step and not plan.has_feedback):
        return None
    shared = engine.query("""
        SELECT decision_id, min(mdp_id), max(mdp_id) FROM transitions
        WHERE decision_id IS NOT NULL
        GROUP BY decision_id HAVING count(*) > 1
        ORDER BY decision_id LIMIT 1""")
    if not shared:
        return None
    [(decision, first, last)] = shared
    where = f"the episode {first!r}" if first == last else f"the episodes {first!r} and {last!r}"
    cause = f"Different steps in {where} have the decision_id {decision!r}"
    mend = "Remove any copy, and give each decision an id of its own."
    if plan.has_feedback:
        raise InputError(f"{cause}, so its feedback would count more than once. {mend}")
    if plan.settings.episodes.from_flags:  # a copy of an episode would get an id of its own
        raise InputError(f"{cause}, so that decision would count more than once. {mend}")
    return f"{cause}. If they are one decision, it counts more than once. {mend}"


def _distributions(
    engine: Engine, plan: Plan, max_actions: int
) -> tuple[list[str], dict[int, int], list[Decade]]:
    """The names of the actions, the number of episodes of each length, and the rewards' sizes."""
    discrete = plan.action_kind == "discrete"
    groups = engine.query(f"""
        SELECT name, steps, decade,
            count(*), min(abs(reward)), max(abs(reward)), min(reward), max(reward)
        FROM (
            SELECT reward,
                {"action" if discrete else "CAST(NULL AS STRING)"} AS name,
                CASE WHEN terminal OR truncated THEN sequence_number_ordinal END AS steps,
                CASE WHEN reward <> 0 THEN floor(log10(abs(reward))) END AS decade
            FROM transitions
        )
        GROUP BY GROUPING SETS ((name), (steps), (decade))
        LIMIT {3 * max_actions}""")
    actions = {name for name, *_ in groups if name is not None}
    if discrete and plan.has("possible_actions"):
        # Most rows list the same actions, so whole lists are compared before any is taken apart.
        possible = engine.query(f"""
            SELECT DISTINCT name FROM (
                SELECT explode(names) AS name FROM (
                    SELECT possible_actions AS names FROM transitions
                    UNION SELECT possible_next_actions FROM transitions WHERE terminal OR truncated
                )
            )
            LIMIT {3 * max_actions}""")
        actions.update(name for (name,) in possible)
    if len(actions) > max_actions:
        raise InputError(f"There are more than the limit of {max_actions:,} actions. {_CONTINUOUS}")
    lengths = {steps: count for _, steps, _, count, *_ in groups if steps is not None}
    decades = [Decade(*rewards) for _, _, decade, *rewards in groups if decade is not None]
    return sorted(actions), lengths, decades


def _episode_warnings(plan: Plan, counts: Counts, lengths: Mapping[int, int]) -> Iterator[str]:
    rules, longest = plan.settings.episodes, max(lengths)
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


def _row_warnings(
    plan: Plan, table: TableSchema, counts: Counts, tallies: Mapping[str, Any]
) -> Iterator[str]:
    total = counts.transitions
    if tallies["certain"] == total and (len(table.actions) > 1 or table.action_features):
        yield (
            "Every action_probability is 1. Unless the behavior policy never explored, that is a "
            "placeholder and not a propensity."
        )
    fractions = [name for name in table.actions if re.fullmatch(r"-?\d*\.\d+([eE].?\d+)?", name)]
    if len(fractions) > max(20, len(table.actions) / 2):
        yield f"Each of {len(table.actions):,} numbers is an action of its own. {_CONTINUOUS}"
    if plan.late_rewards and counts.without_feedback == total:
        yield "No decision has feedback, so every reward is feedback.default_reward."
    if counts.not_kept.get("retry", 0) > counts.rows_read / 10:
        yield (
            f"{counts.not_kept['retry']:,} decisions share an mdp_id and a sequence_number with "
            "another, and were dropped as retries. Check that sequence_number tells steps apart."
        )
    if 0 < tallies["no_probability"] < total:
        yield (
            f"{tallies['no_probability']:,} transitions have no action_probability, though others "
            "have one."
        )
    if tallies["no_state"] and plan.state:
        yield f"{tallies['no_state']:,} transitions have no state feature at all."
    for number, text in (
        (tallies["backwards"], "transitions have a negative time_diff: timestamp runs backwards."),
        (tallies.get("replaced"), "decisions had a reward of their own, which feedback replaced."),
        (tallies.get("clipped"), "rewards were clipped to reward.low or reward.high."),
        (tallies["final_reward"], "last rows have a reward but no action; it is not counted."),
        (
            tallies.get("other_next_state"),
            "rows have next_state_features that differ from the next row's state, which is what "
            "is used. Are rows missing from their episodes?",
        ),
        (counts.not_kept.get("after_the_end"), f"decisions {NOT_KEPT['after_the_end']}."),
        (counts.feedback.get("without_decision"), "rows of feedback match no decision_id."),
        (counts.feedback.get("unreadable"), "rows of feedback have no readable decision_id."),
    ):
        if number:
            yield f"{number:,} {text}"


def why_not_kept(not_kept: Mapping[str, int]) -> str:
    return "; ".join(f"{rows:,} {NOT_KEPT[reason]}" for reason, rows in not_kept.items())


def log(manifest: Manifest) -> None:
    counts = manifest.counts
    _log.info(
        f"Read {counts.rows_read:,} rows: {counts.transitions:,} transitions in "
        f"{counts.episodes:,} episodes ({counts.terminal:,} terminal, "
        f"{counts.truncated:,} truncated)."
    )
    endings = "; ".join(f"{count:,} {ENDINGS[name]}" for name, count in counts.endings.items())
    _log.info(f"Episodes: {endings.format(end=manifest.settings['episodes.end'])}.")
    if counts.began_earlier:
        _log.info(f"{counts.began_earlier:,} episodes began before the rows that were kept.")
    if counts.not_kept:
        _log.info(f"Rows that are no transition: {why_not_kept(counts.not_kept)}.")
    if counts.feedback:
        fates = ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in counts.feedback.items())
        _log.info(f"Feedback: {fates}. {counts.without_feedback:,} decisions have none.")
    if manifest.feedback_delays and REWARD in manifest.feedback_delays.curves:
        _log.info(f"Delays of the feedback: {manifest.feedback_delays.describe()}.")
    for warning in manifest.warnings:
        _log.warning(warning)

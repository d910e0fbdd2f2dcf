"""The timeline job, in the order in which it runs. It is the same on both engines."""

import os
from datetime import UTC, timedelta
from importlib import import_module
from typing import Any, Literal

from reagent_lite.console import stage
from reagent_lite.data.items import TRANSITIONS_FILE, ItemTable
from reagent_lite.errors import InputError
from reagent_lite.output import PathLike, scratch_folder
from reagent_lite.settings import Settings, SettingsLike, load_settings
from reagent_lite.timeline import problems, summary
from reagent_lite.timeline.delays import has_delays
from reagent_lite.timeline.engine import Engine, Positions, WrongGuess
from reagent_lite.timeline.episodes import Clock
from reagent_lite.timeline.ingest.plan import Plan
from reagent_lite.timeline.ingest.sources import Inputs, LogSource, find_inputs
from reagent_lite.timeline.items import find_items
from reagent_lite.timeline.manifest import FILE_NAME, Manifest
from reagent_lite.timeline.transform import first_problem, make_transform

_MICROS_IN_2001 = 10**15  # no counter of steps gets this far
_SET_ASIDE = "To leave out such episodes and go on, set logs.bad_episodes=set_aside."
_BAD_FEEDBACK = "An episode with such feedback is set aside, under the row of its decision."


def build_timeline(
    logs: LogSource,
    output: PathLike | None = None,
    *,
    engine: Literal["local", "spark"] = "local",
    feedback: LogSource | None = None,
    settings: SettingsLike = None,
) -> Manifest:
    """Turn logged decisions, and any late feedback, into a folder of transitions.

    Args:
        logs: A file, folder or glob, a list of them, or a pandas or Arrow table. Spark also takes
            URIs and the names of catalog tables.
        output: The folder to write. Without one the logs are only checked and counted.
        engine: "local", or "spark", which uses the caller's session if there is one.
        feedback: Late rewards, given as `logs` are, and joined on `decision_id`.
        settings: A YAML file, a dict or a `Settings`.

    Returns:
        The manifest, with the schema, the counts, the warnings and the fingerprint.

    Example:
        >>> manifest = rl.build_timeline("logs/", "transitions", feedback="clicks/")
        >>> print(manifest.counts.episodes, manifest.warnings)
    """
    settings = load_settings(settings)
    if output is None:
        with scratch_folder() as folder:
            return run_job(logs, folder / "transitions", settings, engine, feedback)
    return run_job(logs, output, settings, engine, feedback)


def run_job(
    logs: LogSource,
    output: PathLike,
    settings: Settings,
    engine: str = "local",
    feedback: LogSource | None = None,
    default_items: ItemTable | None = None,
) -> Manifest:
    """`build_timeline`. `default_items` is the table for logged ids that come with no other."""
    runner = _engine(engine, settings)
    with stage("Timeline"), runner.writing(os.fspath(output)):
        inputs = find_inputs(logs, feedback, settings, find=runner.find)
        items = find_items(runner, inputs, settings)
        try:
            manifest = _build(runner, inputs, items, default_items)
        except WrongGuess:
            manifest = _build(runner, inputs, items, default_items)
        runner.write_text(FILE_NAME, manifest.model_dump_json(indent=2))
    summary.log(manifest)
    return manifest


def _engine(name: str, settings: Settings) -> Engine:
    if name == "local":
        from reagent_lite.timeline.local.engine import LocalEngine

        return LocalEngine(settings)
    if name != "spark":
        raise InputError(f"There is no engine {name!r}. Choose local or spark.")
    try:
        import_module("pyspark")
    except ModuleNotFoundError as error:
        raise InputError(
            f"The Spark engine needs {error.name}. Install pyspark, or use --engine local."
        ) from error
    from reagent_lite.timeline.spark.engine import SparkEngine

    return SparkEngine(settings)


def _build(
    engine: Engine, inputs: Inputs, items: ItemTable | None, default_items: ItemTable | None
) -> Manifest:
    plan, positions = engine.load(inputs)
    if items is None and plan.action_kind == "discrete":
        items = default_items
    feedback_tallies, feedback_end = _check_feedback(engine, plan, positions)
    clock = _read_clock(engine, plan, feedback_end)
    tallies, files = engine.run(make_transform(plan, engine.sql, clock))
    tallies = feedback_tallies | {name: value or 0 for name, value in tallies.items()}
    if tallies["rows_read"] + tallies.get("feedback.rows_read", 0) != positions.starts[-1]:
        raise InputError("The logs changed while they were read. Run the job again.")
    if tallies["bad"] and (plan.settings.logs.bad_episodes == "stop" or not tallies["transitions"]):
        raise _refusal(engine, plan, positions, tallies)
    if not tallies["transitions"]:
        raise InputError(
            f"The logs give no transitions: of {tallies['rows_read']:,} rows, "
            f"{summary.why_not_kept(summary.counts_under(tallies, 'not_kept'))}."
        )
    if items:
        engine.write_text(TRANSITIONS_FILE, items.content.decode())
    return summary.summarize(engine, plan, positions, clock, tallies, files, items)


def _check_feedback(
    engine: Engine, plan: Plan, positions: Positions
) -> tuple[dict[str, int], int | None]:
    """Refuse feedback that cannot be used. Gives its counts, and the time of the latest."""
    if not plan.has_feedback:
        return {}, None
    if plan.settings.feedback.window and not plan.feedback_has("timestamp"):
        raise InputError(
            f"{plan.feedback_label} has no column 'timestamp', so feedback.window cannot tell "
            f"which feedback came too late. It has {', '.join(map(repr, plan.feedback_columns))}. "
            "Set feedback.timestamp to the column that says when each row came, or add one."
        )
    [(rows, torn, unreadable, end, failed)] = engine.query(f"""
        SELECT count(*), count_if(_torn), count_if(NOT _torn AND decision_id IS NULL),
            max(_time), {first_problem("CASE WHEN NOT _torn THEN _problem END")}
        FROM feedback""")
    if failed:
        position, check, column, value = failed.split(problems.SEPARATOR, 3)
        where = positions.locate(int(position))
        cause = problems.explain(check, column, value, plan.settings.logs)
        if plan.settings.logs.bad_episodes == "stop":
            raise InputError(f"{where}: {cause}. {_SET_ASIDE}")
        plan.warnings.append(f"{where}: {cause}. {_BAD_FEEDBACK}")
    counts = {"rows_read": rows, "torn_line": torn, "unreadable": unreadable}
    return {f"feedback.{name}": count for name, count in counts.items()}, end


def _read_clock(engine: Engine, plan: Plan, feedback_end: int | None) -> Clock:
    settings = plan.settings
    stated = settings.logs.time_diff_from
    served = not stated and plan.has("timestamp") and plan.has("model_version") and not plan.timed
    end = last_step = None
    if served or settings.episodes.idle_timeout or settings.feedback.window or has_delays(plan):
        [(end, last_step)] = engine.query("SELECT max(_time), max(sequence_number) FROM decisions")
    as_of = max((time for time in (end, feedback_end) if time is not None), default=None)
    if moment := settings.feedback.as_of:
        moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
        as_of = (moment - summary.EPOCH) // timedelta(microseconds=1)
    # When a client gives no sequence_number, the service uses the time in microseconds.
    numbered_by_service = served and (last_step or 0) > _MICROS_IN_2001
    return Clock(end, as_of, by_timestamp=stated == "timestamp" or numbered_by_service)


def _refusal(
    engine: Engine, plan: Plan, positions: Positions, tallies: dict[str, Any]
) -> InputError:
    """The error for the first row that fails a check."""
    position, check, column, value = tallies["first_problem"].split(problems.SEPARATOR, 3)
    if column.startswith("feedback "):  # the position is the decision's, which is sound
        return InputError(f"{plan.warnings[-1]} No episode is left.")
    where = positions.locate(int(position))
    [(episode, step)] = engine.query(
        f"SELECT mdp_id, sequence_number FROM decisions WHERE _position = {int(position)}"
    )
    if episode is not None and not plan.settings.one_step:
        if plan.timed and step is not None:
            step = (summary.EPOCH + timedelta(microseconds=step)).isoformat()
        at_step = "" if step is None else f", sequence_number {step}"
        where += f" (episode {episode[:80]!r}{at_step})"
    if check in ("conflicting_rows", "conflicting_decisions"):
        value = positions.locate(int(value))
    users_name = getattr(plan.settings.columns, column, None)
    if isinstance(users_name, str):
        column = f"{column} ({users_name})"
    sentences = [f"{where}: {problems.explain(check, column, value, plan.settings.logs)}."]
    if tallies["bad"] > 1:
        sentences.append(f"{tallies['bad'] - 1:,} more rows fail a check.")
    stopping = plan.settings.logs.bad_episodes == "stop"
    return InputError(" ".join([*sentences, _SET_ASIDE if stopping else "No episode is left."]))

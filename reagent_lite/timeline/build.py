"""The timeline job, in the order in which it runs. It is the same on both engines."""

import bisect
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, timedelta
from typing import Any, Literal

from reagent_lite.errors import InputError
from reagent_lite.output import PathLike
from reagent_lite.settings import Settings, SettingsLike, load_settings
from reagent_lite.timeline import problems, sources, summary
from reagent_lite.timeline.conform import Conformed, conform
from reagent_lite.timeline.engine import Engine, WrongGuess
from reagent_lite.timeline.episodes import Clock
from reagent_lite.timeline.feedback import conform_feedback
from reagent_lite.timeline.files import LogFile
from reagent_lite.timeline.layout import FEEDBACK_ROLES, KEY_ROLES, LOG_ROLES, require
from reagent_lite.timeline.manifest import FILE_NAME, Manifest
from reagent_lite.timeline.plan import Plan
from reagent_lite.timeline.program import assemble, first_problem
from reagent_lite.timeline.sources import Member, Source
from reagent_lite.timeline.survey import Survey
from reagent_lite.timeline.tables import Table, to_arrow

LogSource = PathLike | Sequence[PathLike] | Table
"""A file, folder or glob; several of them; or a pandas or Arrow table."""

_EPOCH_MICROS = 10**15  # 2001; no counter of steps gets there


def build_timeline(
    logs: LogSource,
    output: PathLike,
    *,
    engine: Literal["local", "spark"] = "local",
    feedback: LogSource | None = None,
    settings: SettingsLike = None,
) -> Manifest:
    """Turn logs, and any late feedback, into a folder of transitions."""
    settings = load_settings(settings)
    # A stream can be read only once.
    logs = to_arrow(logs) if _is_table(logs) else logs
    feedback = to_arrow(feedback) if _is_table(feedback) else feedback
    runner = _engine(engine, settings)
    with runner.writing(os.fspath(output)):
        try:
            manifest = _build(runner, logs, feedback, settings)
        except WrongGuess:
            manifest = _build(runner, logs, feedback, settings)
        runner.write_text(FILE_NAME, manifest.model_dump_json(indent=2))
    summary.show(manifest)
    return manifest


def _engine(name: str, settings: Settings) -> Engine:
    if name == "local":
        from reagent_lite.timeline.local.engine import LocalEngine

        return LocalEngine(settings)
    if name != "spark":
        raise InputError(f"There is no engine {name!r}. Choose local or spark.")
    try:
        from reagent_lite.timeline.spark.engine import SparkEngine
    except ModuleNotFoundError as error:
        raise InputError(
            f"The Spark engine needs {error.name}. Install pyspark, or use --engine local."
        ) from error
    return SparkEngine(settings)


def _build(
    engine: Engine, logs: LogSource, feedback: LogSource | None, settings: Settings
) -> Manifest:
    warnings: list[str] = []
    feedback = settings.feedback.path if feedback is None else feedback
    decisions, late = _inputs(engine, logs, feedback, settings, warnings)
    served = any(member.file.service for member in decisions)
    late_rewards = feedback is not None or served or bool(late)
    grouped = sources.group(decisions, late, settings)

    def require_columns(source: Source, names: Sequence[str]) -> None:
        if source.roles is not KEY_ROLES:
            needs = {"needs_reward": not late_rewards, "needs_id": bool(late)}
            require(names, source.roles, settings, source.first.file.label, **needs)

    # A missing column is refused before the reading, except in JSON, where any line may add one.
    for source in (source for source in grouped if source.first.format != "json"):
        names = source.first.columns
        require_columns(source, [*names, *source.partition_names(names)])
    parts, sizes = engine.stage(grouped)
    for part in (part for part in parts if part.source.first.format == "json" and part.names):
        require_columns(part.source, part.names)
    rows = _Rows([*decisions, *late], list(itertools.accumulate(sizes, initial=0)))
    log_parts = [part for part in parts if not part.source.is_feedback]
    if not log_parts:
        raise _no_rows(logs)
    late_parts = [part for part in parts if part.source.is_feedback]
    plan = Plan(
        settings, engine.sql, log_parts, late_parts, Survey(engine, parts), late_rewards, warnings
    )
    conformed = [conform(plan, part, rows.last) for part in log_parts]
    conformed_feedback = [conform_feedback(plan, part, rows.last) for part in late_parts]

    late_counts, late_end = _check_feedback(engine, plan, conformed_feedback, rows)
    clock = _clock(engine, plan, conformed, late_end)
    tallies, files = engine.run(assemble(plan, clock, conformed, conformed_feedback))
    tallies = {name: 0 if value is None else value for name, value in tallies.items()}
    if tallies["rows_read"] != rows.starts[len(decisions)]:
        raise InputError("The logs changed while they were read. Run the job again.")
    if tallies["bad"] and (settings.logs.bad_episodes == "stop" or not tallies["transitions"]):
        raise _refusal(engine, plan, conformed, rows, tallies)
    if not tallies["transitions"]:
        dropped = summary.reasons(summary.group_of(tallies, "not_kept"))
        raise InputError(
            f"The logs give no transitions: of {tallies['rows_read']:,} rows, {dropped}."
        )
    if not plan.state:
        raise InputError(
            f"{decisions[0].file.label}: state_features is empty in every row. Log the features "
            "there, or set columns.state_features to the columns that hold them."
        )
    if late_counts:
        late_counts |= summary.group_of(tallies, "feedback")
        read = late_counts.pop("rows_read")
        fates = {"rows_read": read, **late_counts}
        fates["without_decision"] = read - sum(late_counts.values())
        tallies = {f"feedback.{name}": count for name, count in fates.items()} | tallies
    return summary.summarize(engine, plan, clock, tallies, files)


def _inputs(
    engine: Engine,
    logs: LogSource,
    feedback: LogSource | None,
    settings: Settings,
    warnings: list[str],
) -> tuple[list[Member], list[Member]]:
    """The decisions and the feedback. The service's folder holds both, told apart by name."""
    skipped: list[str] = []
    files, tables = _find(engine, logs, "the table", skipped)
    given, late_tables = _find(
        engine, [] if feedback is None else feedback, "the feedback table", skipped
    )
    late = {path: file for path, file in given.items() if file.service != "decisions"}
    late |= {path: file for path, file in files.items() if file.service == "feedback"}
    own = [file for path, file in files.items() if path not in late]
    decisions = sources.look_at(own, LOG_ROLES, settings) + tables
    if skipped:
        more = f" and {len(skipped) - 3:,} more" * (len(skipped) > 3)
        warnings.append(
            f"Not read, since they are not named as logs are: {', '.join(skipped[:3])}{more}."
        )
    if not decisions:
        raise _no_rows(logs, *warnings)
    late_members = sources.look_at(list(late.values()), FEEDBACK_ROLES, settings) + late_tables
    for member in decisions + late_members:
        if member.encoding == "cp1252" and not settings.logs.encoding:
            warnings.append(
                f"{member.file.label} is not UTF-8, and is read as Windows-1252. If that is wrong, "
                "set logs.encoding."
            )
    return decisions, late_members


def _is_table(source: object) -> bool:
    return hasattr(source, "__arrow_c_stream__")


def _paths(source: LogSource) -> list[str]:
    paths: Any = [source] if isinstance(source, str | os.PathLike) else source
    if not isinstance(paths, Sequence) or not all(isinstance(p, str | os.PathLike) for p in paths):
        raise InputError(
            f"Logs are paths, or a pandas or Arrow table, but this is a {type(source).__name__}."
        )
    return [os.fspath(path) for path in paths]


def _find(
    engine: Engine, source: LogSource, table_label: str, skipped: list[str]
) -> tuple[dict[str, LogFile], list[Member]]:
    """The files by path, so that none is read twice, and the catalog tables."""
    if _is_table(source):
        file = replace(engine.hold(source), label=table_label)
        return {file.path: file}, []
    files: dict[str, LogFile] = {}
    tables = []
    for pattern in _paths(source):
        found = engine.find(pattern, skipped) if pattern else None
        if found is None:
            raise InputError(f"There is no file, folder or match for {pattern!r}.")
        if isinstance(found, Member):
            tables.append(found)
        else:
            files |= {file.path: file for file in found}
    return dict(sorted(files.items())), tables


def _no_rows(logs: LogSource, *notes: str) -> InputError:
    where = "The table" if _is_table(logs) else ", ".join(_paths(logs))
    mend = "Logs are Parquet, JSON Lines or CSV files with one row a decision."
    return InputError(
        " ".join([f"{where or 'The list of logs'} is empty: no rows of decisions.", mend, *notes])
    )


@dataclass(frozen=True)
class _Rows:
    """Which file each position lies in."""

    members: list[Member]
    starts: list[int]

    @property
    def last(self) -> dict[int, int]:
        spans = enumerate(itertools.pairwise(self.starts))
        return {number: end - 1 for number, (start, end) in spans if end > start}

    def file_number(self, position: int) -> int:
        return bisect.bisect_right(self.starts, position) - 1

    def locate(self, position: int) -> str:
        number = self.file_number(position)
        return self.members[number].locate(position - self.starts[number] + 1)


def _check_feedback(
    engine: Engine, plan: Plan, conformed: list[str], rows: _Rows
) -> tuple[dict[str, int], int | None]:
    """Counts of the rows of feedback, and the time of the latest."""
    found = [
        engine.query(
            part,
            "SELECT count(*), count_if(_torn), count_if(NOT _torn AND decision_id IS NULL), "
            f"max(_time), {first_problem('CASE WHEN NOT _torn THEN _problem END')} FROM ({query})",
        )[0]
        for part, query in zip(plan.feedback, conformed, strict=True)
    ]
    if not found:
        return {}, None
    *counts, ends, failed = zip(*found, strict=True)
    if any(failed) and plan.settings.logs.bad_episodes == "stop":
        position, *problem = min(filter(None, failed)).split(problems.SEPARATOR, 3)
        raise InputError(
            f"{rows.locate(int(position))}: {problems.explain(*problem)}. {_SET_ASIDE}"
        )
    totals = dict(zip(("rows_read", "torn_line", "unreadable"), map(sum, counts), strict=True))
    return totals, max((end for end in ends if end is not None), default=None)


def _clock(engine: Engine, plan: Plan, conformed: list[Conformed], late_end: int | None) -> Clock:
    settings = plan.settings
    stated = settings.logs.time_diff_from
    served = not stated and plan.has("timestamp") and plan.has("model_version") and not plan.timed
    end = last_step = None
    if served or settings.episodes.idle_timeout or settings.feedback.window:
        found = [
            engine.query(part, f"SELECT max(_time), max(sequence_number) FROM ({each.sql})")[0]
            for part, each in zip(plan.parts, conformed, strict=True)
        ]
        end, last_step = (
            max((value for value in column if value is not None), default=None)
            for column in zip(*found, strict=True)
        )
    as_of = max((time for time in (end, late_end) if time is not None), default=None)
    if moment := settings.feedback.as_of:
        moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
        as_of = (moment - summary.EPOCH) // timedelta(microseconds=1)
    # The service numbers a decision by the time, in microseconds, when the client gives no number.
    by_timestamp = stated == "timestamp" or (served and (last_step or 0) > _EPOCH_MICROS)
    return Clock(end, as_of, by_timestamp)


_SET_ASIDE = "To leave out such episodes and go on, set logs.bad_episodes=set_aside."


def _refusal(
    engine: Engine, plan: Plan, conformed: list[Conformed], rows: _Rows, tallies: dict[str, Any]
) -> InputError:
    position, check, column, value = tallies["first_problem"].split(problems.SEPARATOR, 3)
    position, number = int(position), rows.file_number(int(position))
    part, each = next(
        pair for pair in zip(plan.parts, conformed, strict=True) if number in pair[0].source.members
    )
    query = f"SELECT mdp_id, sequence_number FROM ({each.sql}) WHERE _position = {position}"
    episode, step = engine.query(part, query)[0]
    where = rows.locate(position)
    if episode is not None and not plan.settings.one_step:
        if plan.timed and step is not None:
            step = (summary.EPOCH + timedelta(microseconds=step)).isoformat()
        at = f", sequence_number {step}" * (step is not None)
        where += f" (episode {episode[:80]!r}{at})"
    if check == "conflicting_rows":
        value = rows.locate(int(value))
    theirs = getattr(plan.settings.columns, column, None)
    cause = problems.explain(
        check, f"{column} ({theirs})" if isinstance(theirs, str) else column, value
    )
    others = f" {tallies['bad'] - 1:,} more rows fail a check." * (tallies["bad"] > 1)
    stopping = plan.settings.logs.bad_episodes == "stop"
    return InputError(
        f"{where}: {cause}.{others} {_SET_ASIDE if stopping else 'No episode is left.'}"
    )

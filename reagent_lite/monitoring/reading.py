"""From a service's log folder to the decisions of the test that is now deployed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.arrays import Bools, Codes, Floats, Ints, owners_of
from reagent_lite.data.convert import episode_offsets, stable_hashes
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.encode import to_numpy
from reagent_lite.data.reference import Bins, feature_columns
from reagent_lite.data.schema import Feature
from reagent_lite.data.times import SERVED_TIME, decision_times
from reagent_lite.errors import InputError
from reagent_lite.monitoring.analysis import Earlier, limited_signals
from reagent_lite.monitoring.experiment import Experiment
from reagent_lite.monitoring.maturity import measure_waits
from reagent_lite.monitoring.traffic import Traffic, sum_of_each
from reagent_lite.output import PathLike, scratch_folder
from reagent_lite.serving.deployment import CALLER
from reagent_lite.settings import Settings, layered
from reagent_lite.settings.logs import Columns
from reagent_lite.timeline import Transitions, build_timeline

_log = logging.getLogger(__name__)

_COLUMNS = (
    *("mdp_id", "unit_id", "timestamp", "sequence_number_ordinal", "time_diff", "terminal"),
    *("truncated", "reward", "metrics", "model_version", "feedback_time", "feedback_count"),
    *("experiment", "arm", "arm_version", "candidate_share", "fallback", SERVED_TIME),
)
_MAX_COVARIATES = 200
_ROWS_FOR_BINS = 20_000
_NEVER = datetime(2200, 1, 1, tzinfo=UTC)


class ServiceLog:
    """The transitions of a log folder. All but the features is held in memory.

    `rows` are the indices of the current test's decisions, in the order of their times.
    """

    def __init__(self, dataset: Dataset, experiment: Experiment, settings: Settings) -> None:
        self._dataset, self._settings = dataset, settings
        self.manifest = dataset.manifest
        self._table = table = dataset.read(np.ones(len(dataset), dtype=bool), _COLUMNS)
        self._time, self._feedback_time = self._seconds("timestamp"), self._seconds("feedback_time")
        self.now = float(np.nanmax([self._time, self._feedback_time]))
        if as_of := settings.feedback.as_of:
            self.now = (as_of if as_of.tzinfo else as_of.replace(tzinfo=UTC)).timestamp()
        self.ages_as_of = decision_times(table)
        """For every row of the log."""
        self._episode = owners_of(episode_offsets(table))
        # The service assigns each request by its own unit_id, which may vary within an episode.
        units = table["mdp_id"]
        if "unit_id" in table.column_names:
            units = pc.coalesce(table["unit_id"], units)
        self._unit = stable_hashes(units)
        self.left_out: dict[str, int] = {}
        """The decisions that are not of this test, by reason."""
        self._is_same_experiment = self.equals("experiment", experiment.name)
        rows = np.flatnonzero(self._select(experiment))
        self.rows: Ints = rows[np.argsort(self._time[rows], kind="stable")]

    def equals(self, column: str, text: str | None) -> Bools:
        """For every row of the log. A column that the log lacks is null."""
        if column not in self._table.column_names:
            return np.full(len(self._table), text is None)
        values = self._table[column].cast(pa.string())
        found = values.is_null() if text is None else pc.equal(values, text).fill_null(False)
        return to_numpy(found, np.bool_)

    def numbers(self, column: str) -> Floats:
        """For every row of the log."""
        if column not in self._table.column_names:
            return np.full(len(self._table), np.nan)
        return to_numpy(self._table[column])

    def read(self, rows: Ints, column: str) -> Any:
        """A column that is not held in memory, for these rows in this order."""
        ordered = np.sort(rows)
        chunks = [chunk for block in self._stream(ordered, column) for chunk in block.chunks]
        return pa.chunked_array(chunks).take(np.searchsorted(ordered, rows))

    def traffic(self) -> Traffic:
        return self._traffic(self.rows, self._feature_bins())

    def earlier(self) -> Earlier:
        """What the rows from before the test show."""
        start = self._time[self.rows].min(initial=np.inf)
        before = np.flatnonzero(self._time < start)
        if not len(before) or not len(self.rows):
            return Earlier()
        before = before[np.argsort(self._time[before], kind="stable")]
        traffic = self._traffic(before, np.zeros((len(before), 0), np.uint8))
        # Under the same experiment name the arms were assigned by the same hash, so what a unit
        # earned there is not from before its assignment.
        known = ~(traffic.feedback_time >= start) & ~self._is_same_experiment[before]
        units, ours = np.unique(self._unit[self.rows]), self._unit[before]
        known &= np.isin(ours, units)
        reward = sum_of_each(np.searchsorted(units, ours[known]), traffic.reward[known], len(units))
        waits = measure_waits(traffic, limited_signals(traffic, self._settings))
        return Earlier(waits, reward)

    def split_episodes(self) -> float:
        """The share of the test's episodes whose requests named more than one unit."""
        episode, unit = self._episode[np.sort(self.rows)], self._unit[np.sort(self.rows)]
        changes = (np.diff(episode) == 0) & (unit[1:] != unit[:-1])
        return len(np.unique(episode[1:][changes])) / max(len(np.unique(episode)), 1)

    def _select(self, experiment: Experiment) -> Bools:
        """The experiment's rows since its arms last held other models than they do now."""
        in_time = self._time <= self.now
        if experiment.deployment is None:
            fell_back = self.equals("model_version", CALLER) & self._is_same_experiment
            kept = (self.equals("model_version", experiment.control.version) | fell_back) & in_time
            self.left_out = {"other_models": int((~kept).sum())}
            return kept
        named = self._is_same_experiment & in_time
        is_current = np.zeros(len(named), dtype=bool)
        for arm, version in experiment.versions.items():
            is_current |= self.equals("arm", arm) & self.equals("arm_version", version)
        kept = named & is_current
        if (named & ~is_current).any():
            kept &= self._time > self._time[named & ~is_current].max()
            if experiment.candidate:  # until it appears, the control's rows may be the last test's
                appears = self._time[kept & self.equals("arm", "candidate")].min(initial=np.inf)
                kept &= self._time >= appears
        self.left_out = {
            "other_experiments": int((~self._is_same_experiment).sum()),
            "other_models": int((named & ~kept).sum()),
        }
        return kept

    def _traffic(self, rows: Ints, features: Codes) -> Traffic:
        unit = np.unique(self._unit[rows], return_inverse=True)[1]
        episode = np.unique(self._episode[rows] * len(rows) + unit, return_inverse=True)[1]
        ends = self.numbers("terminal") == 1
        if limit := self._settings.episodes.max_steps:
            ends |= self.numbers("sequence_number_ordinal") >= limit
        metrics = {}
        if "metrics" in self._table.column_names:
            column = self._table["metrics"]
            named = zip(column.type.names, column.flatten(), strict=True)
            metrics = {name: np.nan_to_num(to_numpy(values)[rows]) for name, values in named}
        return Traffic(
            now=self.now,
            time=self._time[rows],
            unit=unit,
            episode=episode,
            is_candidate=self.equals("arm", "candidate")[rows],
            share=np.nan_to_num(self.numbers("candidate_share")[rows]),
            reward=self.numbers("reward")[rows],
            ends_episode=ends[rows],
            feedback_time=self._feedback_time[rows],
            features=features,
            metrics=metrics,
            # A stray resend does not make feedback in several parts the rule.
            feedback_repeats=bool(
                np.sum(self.numbers("feedback_count")[rows] > 1) > len(rows) / 500
            ),
        )

    def _feature_bins(self) -> Codes:
        """The test's state features, whether or not a model takes them."""
        kinds = list(self.manifest.table.state_features.items())[:_MAX_COVARIATES]
        if not kinds or not len(self.rows):
            return np.zeros((len(self.rows), 0), np.uint8)
        features = [
            Feature(name=name, categories=[]) if kind == "text" else Feature(name=name, low=0)
            for name, kind in kinds
        ]
        first = feature_columns(self.read(self.rows[:_ROWS_FOR_BINS], "state_features"), features)
        fitted = [Bins.fit(name, column) for name, column in first.items()]
        ordered, blocks = np.sort(self.rows), []
        for structs in self._stream(ordered, "state_features"):
            columns = feature_columns(structs, features)
            blocks.append(np.column_stack([bins.codes(columns[bins.name]) for bins in fitted]))
        return np.concatenate(blocks)[np.searchsorted(ordered, self.rows)]

    def _stream(self, ordered: Ints, column: str) -> Iterator[Any]:
        start = 0
        for block in self._dataset.stream(np.ones(len(self._dataset), dtype=bool), [column]):
            first, end = np.searchsorted(ordered, [start, start + len(block)])
            if first < end:
                yield block[column].take(ordered[first:end] - start)
            start += len(block)

    def _seconds(self, column: str) -> Floats:
        if column not in self._table.column_names:
            return np.full(len(self._table), np.nan)
        micros = self._table[column].cast(pa.timestamp("us", "UTC")).cast(pa.int64())
        return np.asarray(to_numpy(micros) / 1e6)


@contextmanager
def read_log(log_dir: PathLike, experiment: Experiment, settings: Settings) -> Iterator[ServiceLog]:
    """Run the timeline on the folder, so that rewards and episodes are as in training."""
    for_timeline = settings.model_copy(update={"columns": Columns()})
    if for_timeline != settings:  # as in a file that was written for training on other logs
        _log.warning(
            "The settings under `columns` are not used, since the service names its log's columns. "
            "To judge by a metric, put it in the reward with the settings under `reward`."
        )
    if settings.feedback.window and not settings.feedback.as_of:
        # Young decisions are kept, since drift and the sample ratio need no feedback.
        for_timeline = layered(for_timeline, {"feedback.as_of": _NEVER})
    with scratch_folder() as scratch:
        manifest = build_timeline(log_dir, scratch / "transitions", settings=for_timeline)
        dataset = Dataset(Transitions(scratch / "transitions", manifest))
        if not {"timestamp", "model_version"} <= set(dataset.columns):
            raise InputError(
                f"{log_dir} is not a service's log: its rows have no timestamp and model_version. "
                "Give the folder that `serve --log-dir` wrote."
            )
        yield ServiceLog(dataset, experiment, settings)

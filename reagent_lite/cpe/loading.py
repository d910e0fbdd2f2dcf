"""From transitions on disk to the episodes, and the policies in their states, for `assess`."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from reagent_lite.arrays import Bools
from reagent_lite.bundle.manifest import SEEN_FILE
from reagent_lite.cpe.assess import Logs, TargetPolicy
from reagent_lite.cpe.budget import release_memory, rows_for_models
from reagent_lite.cpe.censoring import complete_episodes
from reagent_lite.cpe.clock import read_clock
from reagent_lite.cpe.log_faults import read_log_facts
from reagent_lite.cpe.policies import (
    BundleSource,
    Source,
    lists_its_actions,
    probabilities_from_column,
)
from reagent_lite.cpe.policies.bundle import with_history_of
from reagent_lite.cpe.report import Reason
from reagent_lite.cpe.survey import count_versions, named_versions, survey
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.dataset import ARRAY_COLUMNS, Dataset
from reagent_lite.data.episodes import Episodes
from reagent_lite.data.seen import doubt_about_seen, find_seen
from reagent_lite.errors import InputError
from reagent_lite.normalization import Normalization, fit_normalization
from reagent_lite.settings import Settings

_log = logging.getLogger(__name__)

_MAX_FIT_ROWS = 400_000  # more unscored rows would slow the value models and hardly improve them
_SAMPLE_TO_CHUNK = 3  # the sample stays in memory beside each chunk
_MAX_CHUNK_ROWS = 100_000
_BYTES_PER_SCORE = 250
_BYTES_PER_METRIC = 70
_SHARE_FOR_SCORES = 0.7  # of the spare memory; the rest is for the sample
_ALWAYS_SCORED = 2_000_000  # so that a budget with next to nothing to spare still has an answer


@dataclass
class _Notes:
    """What the report will say of the episodes that were read."""

    left_out: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    reasons: list[Reason] = field(default_factory=list)


def load(
    dataset: Dataset,
    sources: Sequence[Source],
    settings: Settings,
    split: tuple[Bools, Bools] | None = None,
) -> tuple[Logs, list[TargetPolicy]]:
    """Read the episodes that fit in memory, and ask each source what it would do in them.

    Any others are streamed from the dataset when they are scored, so its files must stay.

    `split` gives the episodes to score, and others that only the models may use. By default all
    are scored that no bundle was trained on. Nor do the models use those: they would share the
    noise that the policy has learned.
    """
    settings = with_history_of(sources, settings)
    notes, reasons = _Notes(), [source.check(dataset) for source in sources]
    if split is None:
        split = _unseen(dataset, sources, notes), np.zeros(len(dataset), dtype=bool)
    complete = complete_episodes(dataset, split[0], settings)
    notes.left_out |= complete.left_out
    notes.reasons += complete.reasons
    split = split[0] & complete.episodes, split[1] & complete.episodes
    columns = [*ARRAY_COLUMNS, *(name for each in sources for name in each.columns(dataset))]
    # A run's overrides may name features that these logs lack, and these transforms serve only
    # the value models.
    plain = settings.model_copy(update={"normalization": Settings().normalization})
    most_rows = dataset.rows_that_fit(settings.memory_gb, settings.history.steps)
    normalization = fit_normalization(dataset, _sample(dataset, *split, most_rows), plain)
    chosen, read = _within_memory(dataset, split, normalization, len(sources), settings, notes)
    actions = _all_actions(dataset, chosen | read, normalization.inputs.actions, sources)
    schema = normalization.inputs.model_copy(update={"actions": actions})
    table = dataset.read(read, [*columns, "model_version", "action_probabilities"])
    episodes = to_episodes(table, schema)

    in_sample = chosen[read] & episodes.from_start
    if not in_sample.any():
        raise InputError(
            "Every episode to be evaluated began before the logs do, so none shows a return from "
            "its start. Give logs that reach further back."
        )
    behavior = None
    if "action_probabilities" in table.column_names and episodes.choices is not None:
        behavior = probabilities_from_column(
            table, "action_probabilities", episodes, needed=np.empty(0, dtype=np.int64)
        )
    policies = [
        TargetPolicy(
            source.distribution(table, episodes),
            source.name,
            source.model_version,
            own,
            elsewhere=source.distribution,
        )
        for source, own in zip(sources, reasons, strict=True)
    ]
    scored = read.copy()
    scored[read] = in_sample
    rows = np.flatnonzero(in_sample[episodes.episode_of_row])
    versions, found = named_versions(count_versions(table, rows)), None
    del table
    release_memory()
    if (chosen & ~read).any():
        found = survey(dataset, chosen, read, schema)
        scored, versions = found.scored, found.model_versions
        notes.reasons.append(_streamed(int(in_sample.sum()), int(scored.sum()), settings))
    if partial := int((chosen & ~scored).sum()):
        notes.left_out["began_before_the_logs"] = partial

    def chunks() -> Iterator[tuple[pa.Table, Episodes]]:
        size = min(max(dataset.rows(read) // _SAMPLE_TO_CHUNK, 1), _MAX_CHUNK_ROWS)
        for chunk in dataset.chunks(scored & ~read, columns, size):
            yield chunk, to_episodes(chunk, schema)

    for text in notes.warnings:
        _log.warning(text)
    _log.info(f"Evaluating on {int(scored.sum()):,} episodes ({dataset.rows(scored):,} rows)")
    logs = Logs(
        episodes=episodes,
        scored=in_sample,
        normalization=normalization,
        behavior_distribution=behavior,
        model_versions=versions,
        left_out=notes.left_out,
        warnings=notes.warnings + dataset.manifest.warnings,
        reasons=notes.reasons,
        clock=read_clock(dataset, scored, read),
        facts=read_log_facts(dataset, scored, read),
        survey=found,
        chunks=chunks,
    )
    return logs, policies


def _unseen(dataset: Dataset, sources: Sequence[Source], notes: _Notes) -> Bools:
    """The episodes that none of the bundles was trained or chosen on."""
    seen = np.zeros(len(dataset), dtype=bool)
    for source in sources:
        if isinstance(source, BundleSource) and SEEN_FILE in source.bundle.manifest.checksums:
            stored, inputs = source.bundle.read(SEEN_FILE), source.bundle.manifest.inputs
            by_bundle, same_id = find_seen(dataset, stored, inputs)
            seen |= by_bundle
            if doubt := doubt_about_seen(dataset, stored, inputs, by_bundle):
                text = (
                    f"These logs may hold episodes that the model {source.name} was trained on, "
                    f"which would flatter it: {doubt}. Give the logs with the columns, values and "
                    "settings that training had. If they are all new, set "
                    "gate.accept=[possibly_seen]."
                )
                notes.reasons.append(Reason(code="possibly_seen", text=text, blocks=True))
            elif same_id:
                notes.warnings.append(
                    f"{same_id:,} episodes share an mdp_id with one that the model {source.name} "
                    "was trained on, but not its states and actions. They were taken to be new."
                )
    if seen.all():
        raise InputError(
            f"All {len(dataset):,} episodes of these logs were used to train or choose the "
            "policy or its baseline, so they would flatter it. Evaluate on newer logs."
        )
    if count := int(seen.sum()):
        notes.left_out["seen_in_training"] = count
        text = f"Episodes that a bundle was trained or chosen on were left out: {count:,}."
        notes.reasons.append(Reason(code="seen_episodes", text=text))
    return ~seen


def _within_memory(
    dataset: Dataset,
    split: tuple[Bools, Bools],
    normalization: Normalization,
    policies: int,
    settings: Settings,
    notes: _Notes,
) -> tuple[Bools, Bools]:
    """The episodes to score, and those to hold in memory for the models."""
    (chosen, extra), memory_gb = split, settings.memory_gb
    if dataset.rows(chosen) > rows_for_models(dataset, normalization, policies, memory_gb):
        chosen = _with_room_for_scores(dataset, chosen, settings, notes)
        memory_gb -= _bytes_per_score(dataset, settings) * int(chosen.sum()) / 1e9
    rows = rows_for_models(dataset, normalization, policies, memory_gb)
    return chosen, _sample(dataset, chosen, extra, rows)


def _sample(dataset: Dataset, chosen: Bools, extra: Bools, rows: int) -> Bools:
    """About so many rows at most, of `extra` episodes only if all the `chosen` ones fit."""
    sample, room = dataset.sample(chosen, rows), min(rows - dataset.rows(chosen), _MAX_FIT_ROWS)
    return sample | dataset.sample(extra, room) if room > 0 else sample


def _bytes_per_score(dataset: Dataset, settings: Settings) -> int:
    """What each streamed episode takes: its influence on every estimate, and working space."""
    kept = len(settings.limited_metrics)
    in_passing = 2 if dataset.manifest.table.metrics else 0
    return _BYTES_PER_SCORE + _BYTES_PER_METRIC * (kept + in_passing)


def _with_room_for_scores(
    dataset: Dataset, chosen: Bools, settings: Settings, notes: _Notes
) -> Bools:
    """All the chosen episodes, unless even a few numbers for each would exceed the budget."""
    each, count = _bytes_per_score(dataset, settings), int(chosen.sum())
    most = max(_SHARE_FOR_SCORES * dataset.spare_bytes(settings.memory_gb) / each, _ALWAYS_SCORED)
    if count <= most:
        return chosen
    scored = dataset.sample(chosen, int(dataset.rows(chosen) * most / count))
    notes.left_out["beyond_memory"] = count - int(scored.sum())
    needed = settings.memory_gb + (count - most) * each / _SHARE_FOR_SCORES / 1e9
    text = (
        f"Each scored episode takes {each} bytes. To keep within memory_gb={settings.memory_gb:g}, "
        f"a random sample of whole units was scored: {int(scored.sum()):,} of {count:,} episodes. "
        f"For narrower intervals, raise it to about {math.ceil(needed) + 1}."
    )
    notes.reasons.append(Reason(code="sampled", text=text))
    return scored


def _streamed(in_sample: int, scored: int, settings: Settings) -> Reason:
    text = (
        f"To keep within memory_gb={settings.memory_gb:g}, the models were fitted on a random "
        f"sample of whole units: {in_sample:,} of the {scored:,} scored episodes. The others were "
        "streamed through the estimators. The intervals allow for that, so more memory would "
        "narrow those that rest on the models."
    )
    return Reason(code="streamed", text=text)


def _all_actions(
    dataset: Dataset, chosen: Bools, logged: list[str], sources: Sequence[Source]
) -> list[str]:
    """In a row without possible_actions, the logged actions and the policies' own are possible."""
    if not logged or all(
        lists_its_actions(table).all()
        for table in dataset.stream(chosen, ["terminal", "possible_actions"])
    ):
        return sorted(logged)
    return sorted(set(logged).union(*(each.actions(dataset, chosen) for each in sources)))

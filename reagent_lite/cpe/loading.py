"""From transitions on disk to the episodes, and the policies in their states, for `assess`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.arrays import Bools, Ints
from reagent_lite.bundle.manifest import SEEN_FILE
from reagent_lite.cpe.assess import Logs, TargetPolicy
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
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.dataset import ARRAY_COLUMNS, Dataset
from reagent_lite.data.seen import doubt_about_seen, find_seen
from reagent_lite.errors import InputError
from reagent_lite.normalization import fit_normalization
from reagent_lite.settings import Settings

_log = logging.getLogger(__name__)

_MAX_FIT_ROWS = 400_000  # more unscored rows would slow the value models and hardly improve them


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
    scored, extra = _within_memory(dataset, *split, settings, notes)
    read = scored | extra
    columns = [*ARRAY_COLUMNS, "model_version", "action_probabilities"]
    table = dataset.read(read, columns + [c for each in sources for c in each.columns(dataset)])
    # A run's overrides may name features that these logs lack, and these transforms serve only
    # the value models.
    plain = settings.model_copy(update={"normalization": Settings().normalization})
    normalization = fit_normalization(dataset, read, plain)
    actions = _all_actions(table, normalization.inputs.actions, sources)
    episodes = to_episodes(table, normalization.inputs.model_copy(update={"actions": actions}))

    scored = scored[read]
    if partial := int((scored & ~episodes.from_start).sum()):
        notes.left_out["began_before_the_logs"] = partial
    scored &= episodes.from_start
    if not scored.any():
        raise InputError(
            "Every episode to be evaluated began before the logs do, so none shows a return from "
            "its start. Give logs that reach further back."
        )
    rows = np.flatnonzero(scored[episodes.episode_of_row])
    behavior = None
    if "action_probabilities" in table.column_names and episodes.choices is not None:
        behavior = probabilities_from_column(
            table, "action_probabilities", episodes, needed=np.empty(0, dtype=np.int64)
        )
    policies = [
        TargetPolicy(source.distribution(table, episodes), source.name, source.model_version, own)
        for source, own in zip(sources, reasons, strict=True)
    ]
    for text in notes.warnings:
        _log.warning(text)
    _log.info(f"Evaluating on {int(scored.sum()):,} episodes ({len(rows):,} rows)")
    scored_in_dataset = read.copy()
    scored_in_dataset[read] = scored
    logs = Logs(
        episodes=episodes,
        scored=scored,
        normalization=normalization,
        behavior_distribution=behavior,
        model_versions=_model_versions(table, rows),
        left_out=notes.left_out,
        warnings=notes.warnings + dataset.manifest.warnings,
        reasons=notes.reasons,
        clock=read_clock(dataset, scored_in_dataset, read),
        facts=read_log_facts(dataset, scored_in_dataset, read),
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
    dataset: Dataset, chosen: Bools, extra: Bools, settings: Settings, notes: _Notes
) -> tuple[Bools, Bools]:
    budget = dataset.rows_that_fit(settings.memory_gb, settings.history.steps)
    scored = dataset.sample(chosen, budget)
    if dropped := int((chosen & ~scored).sum()):
        notes.left_out["beyond_memory"] = dropped
        text = (
            f"To keep within memory_gb={settings.memory_gb:g}, a random sample of whole units was "
            f"evaluated: {int(scored.sum()):,} of {int(chosen.sum()):,} episodes. Raise it for "
            "narrower intervals."
        )
        notes.reasons.append(Reason(code="sampled", text=text))
    room = min(budget - dataset.rows(scored), _MAX_FIT_ROWS)
    return scored, dataset.sample(extra, room) if room > 0 else np.zeros_like(extra)


def _all_actions(table: pa.Table, logged: list[str], sources: Sequence[Source]) -> list[str]:
    """In a row without possible_actions, the logged actions and the policies' own are possible."""
    actions = set(logged)
    if logged and not lists_its_actions(table).all():
        for source in sources:
            actions |= source.actions(table, logged)
    return sorted(actions)


def _model_versions(table: pa.Table, rows: Ints) -> dict[str, int]:
    """The rows that each behavior policy decided, the most first."""
    if "model_version" not in table.column_names or table["model_version"].null_count == len(table):
        return {}
    versions = pc.cast(table["model_version"].take(rows), pa.string()).fill_null("(none)")
    counts = pc.value_counts(versions).to_pylist()
    return {each["values"]: each["counts"] for each in sorted(counts, key=lambda c: -c["counts"])}

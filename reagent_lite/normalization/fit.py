"""Fitting a normalization in one pass over transitions, in bounded memory."""

import difflib
import logging
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.arrays import Bools, Floats
from reagent_lite.data.actions import ACTION_SPACES
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.derived import length_feature, time_features
from reagent_lite.data.encode import to_numpy
from reagent_lite.data.schema import Feature, History, Schema
from reagent_lite.data.times import TIME_COLUMNS, decision_times
from reagent_lite.errors import InputError
from reagent_lite.normalization.choose import choose_for_list, choose_transform, context_of
from reagent_lite.normalization.summary import Summary
from reagent_lite.normalization.transforms import Normalization, Transform
from reagent_lite.normalization.vocabulary import MAX_FLAGS
from reagent_lite.settings import Settings, SettingsLike, load_settings
from reagent_lite.settings.normalization import NormalizationSettings, Override
from reagent_lite.timeline import TableSchema

_log = logging.getLogger(__name__)

_REWARD_SAMPLE_ROWS = 50_000
_MAX_STACKED_STEPS = 16
_GRU_TRAINED_STEPS = 16


def fit_normalization(
    dataset: Dataset, chosen: Bools, settings: SettingsLike = None
) -> Normalization:
    """Fit a transform for each feature on the episodes of the mask `chosen`."""
    schema = dataset.manifest.table
    columns = ["state_features"]
    if action_column := ACTION_SPACES[schema.action_kind].feature_column:
        columns.append(action_column)
    has_clock = bool(schema.times) and dataset.has_decision_times()
    if has_clock:
        columns += TIME_COLUMNS
    tables = dataset.stream(chosen, columns)
    settings = load_settings(settings)
    fitted = _fit(tables, dataset.rows(chosen), schema, settings, has_clock=has_clock)
    inputs = fitted.inputs.with_text_format(dataset.manifest.settings, schema.decimal_comma)
    fitted = fitted.model_copy(update={"inputs": inputs})
    return _with_history(fitted, dataset, chosen, settings) if settings.history.steps else fitted


def fit_table(table: pa.Table, schema: TableSchema, settings: SettingsLike = None) -> Normalization:
    """Fit a transform for each feature on a table of transitions in memory."""
    has_clock = bool(np.isfinite(decision_times(table)).any())
    return _fit([table], len(table), schema, load_settings(settings), has_clock=has_clock)


def _with_history(
    fitted: Normalization, dataset: Dataset, chosen: Bools, settings: Settings
) -> Normalization:
    """Add the history that the settings ask for, and a transform for its rewards."""
    options, steps = settings.history, settings.history.steps
    rows = min(_REWARD_SAMPLE_ROWS, dataset.rows_that_fit(settings.memory_gb, steps))
    inputs = fitted.inputs.model_copy(update={"history": History(steps=steps)})
    episodes = to_episodes(dataset.read(dataset.sample(chosen, rows)), inputs)
    assert episodes.windows is not None
    # Training must have seen whatever a request can give, or its weights would be untrained.
    known = episodes.windows.reward
    delay = max(_steps_without(~np.isnan(known)), options.reward_delay)
    if dataset.lacks_reward_times(steps):
        delay = steps
    history = History(steps=steps, reward_delay=min(delay, steps))
    default = dataset.manifest.settings.get("feedback.default_reward", 0.0)
    if dataset.manifest.counts.feedback and (episodes.reward == default).any():
        unanswered = {"default_reward": default, "default_delay": _steps_without(known == default)}
        history = history.model_copy(update=unanswered)
    # Not the known rewards: if only clicks send feedback, those are all alike.
    rewards = episodes.reward
    reward = Transform(
        name="reward",
        kind="continuous",
        why="the reward of an earlier step: standardized, with a flag for whether it is known",
        flag_missing=True,
        center=rewards.mean(),
        scale=rewards.std() if np.ptp(rewards) else 1.0,
        clip=settings.normalization.clip,
    )

    prefers_gru = steps > _MAX_STACKED_STEPS or options.burn_in
    if options.encoder == "gru" or (options.encoder == "auto" and prefers_gru):
        burn_in = max(steps - _GRU_TRAINED_STEPS, 0) if options.burn_in is None else options.burn_in
        history = history.model_copy(update={"encoder": "gru", "burn_in": burn_in})
    inputs = inputs.model_copy(update={"history": history})
    return fitted.model_copy(update={"inputs": inputs, "reward": reward}).with_version()


def _steps_without(found: Bools) -> int:
    """In how many latest steps of the windows [S, K] nothing is found."""
    by_lag = np.flip(found.any(axis=0))
    return int(by_lag.argmax()) if by_lag.any() else len(by_lag)


def _fit(
    tables: Iterable[pa.Table],
    rows: int,
    schema: TableSchema,
    settings: Settings,
    *,
    has_clock: bool,
) -> Normalization:
    options, space = settings.normalization, ACTION_SPACES[schema.action_kind]
    zone = options.time_zone
    state = _summaries(schema.state_features, schema, options.overrides, zone, has_clock)
    action = [Summary(name, kind == "text") for name, kind in schema.action_features.items()]
    if space.finite:
        overrides = options.action_overrides
        action = _summaries(schema.action_features, schema, overrides, zone, has_clock)
    candidate_features = [*schema.action_features, *(each.name for each in action)]
    _check_names(options.overrides, [*schema.state_features, *(e.name for e in state)], "overrides")
    _check_names(
        options.action_overrides, candidate_features if space.finite else [], "action_overrides"
    )

    sample_bytes = settings.memory_gb * 1e9 / 8
    rows_that_fit = sample_bytes / (8 * max(len(state) + len(action), 1))
    sample_rate = min(options.sample_rows, rows_that_fit) / max(rows, 1)
    rng = np.random.default_rng(settings.seed)
    for table in tables:
        sample_size = math.ceil(sample_rate * len(table))
        decided = decision_times(table)
        if state:
            _summarize(state, table["state_features"], decided, sample_size, rng)
        if action:
            column = table[space.feature_column]
            structs = pc.list_flatten(column) if space.finite else column
            if space.finite:
                lengths = pc.list_value_length(column).fill_null(0)
                decided = decided.repeat(to_numpy(lengths, np.int64))
            _summarize(action, structs, decided, sample_size, rng)

    of_state = _choose_transforms(state, options.overrides, options)
    if schema.item_key and options.max_embedded:
        # Each candidate of each row would take hundreds of one-hot columns.
        options = options.model_copy(
            update={"max_categories": min(options.max_categories, MAX_FLAGS)}
        )
    if space.finite:
        of_action = _choose_transforms(action, options.action_overrides, options)
    else:
        of_action = [_min_max_transform(summary) for summary in action]
    return Normalization(
        inputs=Schema(
            state_features=[feature for feature, _ in of_state],
            action_kind=schema.action_kind,
            actions=schema.actions,
            action_features=[feature for feature, _ in of_action],
            item_key=schema.item_key,
            items_checksum=schema.items_checksum,
        ),
        state=[transform for _, transform in of_state],
        action=[transform for _, transform in of_action],
    ).with_version()


def _summaries(
    types: Mapping[str, str],
    schema: TableSchema,
    overrides: Mapping[str, Override],
    time_zone: str,
    has_clock: bool,
) -> list[Summary]:
    """One for each feature, but several for a time, unless an override takes it as a number."""
    summaries = []
    for name, kind in types.items():
        if kind == "number" and name in schema.times and name not in overrides:
            parts = time_features(name, time_zone, has_clock=has_clock)
            if not has_clock:
                _log.warning(
                    f"The logs do not say when each decision was made, so the time {name!r} "
                    "is used as it is and not as an age, and to the policy any later time is the "
                    "latest one that it was trained on. Set columns.timestamp."
                )
        elif kind == "text" and name in schema.id_lists:
            parts = [length_feature(name)]
        else:
            summaries.append(Summary(name, kind == "text"))
            continue
        summaries += [Summary(part.name, is_text=False, derived=part) for part in parts]
    return summaries


def _summarize(
    summaries: list[Summary],
    structs: Any,
    decided: Floats,
    sample_size: int,
    rng: np.random.Generator,
) -> None:
    """Add each field of a column of structs to its summary."""
    sampled = np.sort(rng.choice(len(structs), min(sample_size, len(structs)), replace=False))
    fields = dict(zip(structs.type.names, structs.flatten(), strict=True))
    for summary in summaries:
        if summary.derived is None:
            summary.add(fields[summary.name], sampled)
        else:
            summary.add_derived(fields[summary.derived.logged_name], decided, sampled)


def _choose_transforms(
    summaries: list[Summary], overrides: Mapping[str, Override], options: NormalizationSettings
) -> list[tuple[Feature, Transform]]:
    context, columns = context_of(summaries), []
    for summary in summaries:
        if summary.derived and summary.derived.part == "length":
            columns += choose_for_list(summary, overrides, options)
        else:
            override = overrides.get(summary.name, Override())
            columns.append(choose_transform(summary, context, override, options))
    return columns


def _min_max_transform(summary: Summary) -> tuple[Feature, Transform]:
    """Scale one feature of a continuous action, so that its logged range becomes [-1, 1]."""
    if not summary.has_numbers:
        raise InputError(
            f"The action feature {summary.name!r} holds no numbers, and a continuous action needs "
            "them. If the action is one of several candidates, log them in possible_actions."
        )
    low, high = summary.low, summary.high
    if low == high:  # a policy's density needs a range of some width
        margin = 1e-6 * max(abs(low), 1)
        low, high = low - margin, high + margin
    return Feature(name=summary.name, low=low, high=high), Transform(
        name=summary.name,
        kind="continuous",
        why="a continuous action: its logged range becomes -1 to 1",
        missing=summary.missing,
        center=(low + high) / 2,
        scale=(high - low) / 2,
    )


def _check_names(overrides: Iterable[str], features: Collection[str], setting: str) -> None:
    for name in overrides:
        if name not in features:
            close = difflib.get_close_matches(name, list(features), n=1)
            advice = f"Did you mean {close[0]!r}?" if close else "Remove it."
            raise InputError(
                f"normalization.{setting} names {name!r}, which is not a feature that it applies "
                f"to in these logs. {advice}"
            )

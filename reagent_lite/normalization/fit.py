"""Fitting a normalization in one pass over transitions, in bounded memory."""

import difflib
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.arrays import Bools
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.schema import Feature, Schema
from reagent_lite.errors import InputError
from reagent_lite.normalization.choose import choose, role_among
from reagent_lite.normalization.summary import Summary
from reagent_lite.normalization.transforms import Normalization, Transform
from reagent_lite.settings import Settings, SettingsLike, load_settings
from reagent_lite.settings.normalization import Override
from reagent_lite.timeline import TableSchema

_ACTION_COLUMN = {"discrete": [], "parametric": ["possible_actions"], "continuous": ["action"]}


def fit_normalization(
    dataset: Dataset, chosen: Bools, settings: SettingsLike = None
) -> Normalization:
    """The transforms that suit the chosen episodes."""
    settings = load_settings(settings)
    schema = dataset.manifest.table
    tables = dataset.stream(chosen, ["state_features", *_ACTION_COLUMN[schema.action_kind]])
    return _fit(tables, dataset.rows(chosen), schema, settings)


def fit_table(table: pa.Table, schema: TableSchema, settings: SettingsLike = None) -> Normalization:
    """The same for a table of transitions in memory."""
    return _fit([table], len(table), schema, load_settings(settings))


def _fit(
    tables: Iterable[pa.Table], rows: int, schema: TableSchema, settings: Settings
) -> Normalization:
    options = settings.normalization
    parametric = schema.action_features if schema.action_kind == "parametric" else {}
    _check_names(options.overrides, schema.state_features, "overrides")
    _check_names(options.action_overrides, parametric, "action_overrides")
    state = [Summary(name, kind == "text") for name, kind in schema.state_features.items()]
    action = [Summary(name, kind == "text") for name, kind in schema.action_features.items()]
    fits = settings.memory_gb * 1e9 / 8 / (8 * max(len(state) + len(action), 1))  # in an eighth
    share = min(options.sample_rows, fits) / max(rows, 1)
    rng = np.random.default_rng(settings.seed)
    for table in tables:
        quota = math.ceil(share * len(table))
        _add(state, table["state_features"], quota, rng)
        if schema.action_kind == "parametric":
            _add(action, pc.list_flatten(table["possible_actions"]), quota, rng)
        elif schema.action_kind == "continuous":
            _add(action, table["action"], quota, rng)

    def choose_all(
        summaries: list[Summary], overrides: Mapping[str, Override]
    ) -> list[tuple[Feature, Transform]]:
        role = role_among(summaries)
        return [choose(s, role, overrides.get(s.name, Override()), options) for s in summaries]

    of_state = choose_all(state, options.overrides)
    if schema.action_kind == "continuous":
        of_action = [_over_its_range(summary) for summary in action]
    else:
        of_action = choose_all(action, options.action_overrides)
    return Normalization(
        inputs=Schema(
            state_features=[feature for feature, _ in of_state],
            action_kind=schema.action_kind,
            actions=schema.actions,
            action_features=[feature for feature, _ in of_action],
        ),
        state=[transform for _, transform in of_state],
        action=[transform for _, transform in of_action],
    )


def _add(summaries: list[Summary], structs: Any, quota: int, rng: np.random.Generator) -> None:
    if not summaries:
        return
    sampled = np.sort(rng.choice(len(structs), min(quota, len(structs)), replace=False))
    fields = dict(zip(structs.type.names, structs.flatten(), strict=True))
    for summary in summaries:
        summary.add(fields[summary.name], sampled)


def _over_its_range(summary: Summary) -> tuple[Feature, Transform]:
    """One feature of a continuous action: its logged range becomes [-1, 1]."""
    low, high = summary.low, summary.high
    if summary.is_text or low > high:
        raise InputError(
            f"The action feature {summary.name!r} holds no numbers, and a continuous action needs "
            "them. If the action is one of several candidates, log them in possible_actions."
        )
    if low == high:  # a range of no width has no density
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


def _check_names(overrides: Iterable[str], features: Mapping[str, object], key: str) -> None:
    for name in overrides:
        if name not in features:
            near = difflib.get_close_matches(name, list(features), n=1)
            mend = f"Did you mean {near[0]!r}?" if near else "Remove it."
            raise InputError(f"normalization.{key} names {name!r}, no such feature here. {mend}")

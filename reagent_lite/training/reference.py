"""What a run keeps of its logs, so that any bundle of it can be watched for drift.

The run stores a sample with the model's inputs. An export adds what its own policy does there.
"""

import io
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import ndtri

from reagent_lite.arrays import Floats, Ints, owners_of
from reagent_lite.bundle.manifest import RARE_FILE, REFERENCE_FILE
from reagent_lite.bundle.rare import rare_key, write_keys
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.data.choices import Choices
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.reference import (
    Bins,
    Column,
    Header,
    Reference,
    action_columns,
    feature_columns,
    sum_by,
)
from reagent_lite.data.schema import Feature, Schema
from reagent_lite.data.times import decision_times

_MAX_ROWS, _MIN_ROWS = 20_000, 1_000
_MAX_RARE = 200_000
_STATES_AT_ONCE = 512
_LAGS, _FOLLOWS_ALPHA = 4, 0.01


def sample_logs(dataset: Dataset, inputs: Schema) -> dict[str, bytes]:
    """The files for a new run, by name."""
    rows = int(
        np.clip(dataset.rows_that_fit(1.0) / (1 + inputs.history_steps), _MIN_ROWS, _MAX_ROWS)
    )
    table = dataset.read(dataset.sample(np.ones(len(dataset), dtype=bool), rows))
    episodes = to_episodes(table, inputs)
    columns = feature_columns(table["state_features"], inputs.state_features, decision_times(table))
    fitted = [(Bins.fit(name, column), column) for name, column in columns.items()]
    fitted.append((Bins.fit("reward", episodes.reward, "reward"), episodes.reward))
    lengths = np.diff(episodes.offsets)[episodes.terminal]
    steps = float(np.median(lengths)) if 2 * len(lengths) > len(episodes) else None
    ones = np.ones(episodes.rows)
    reference = Reference(
        header=Header(columns=[bins for bins, _ in fitted], episode_steps=steps),
        codes=np.column_stack([bins.codes(column) for bins, column in fitted]),
        unit=np.unique(episodes.unit, return_inverse=True)[1][episodes.episode_of_row],
        step=episodes.step,
        weight=ones if episodes.row_weight is None else episodes.row_weight,
        ratio=ones,
    )
    decided = np.arange(episodes.rows)
    more: dict[str, np.ndarray] = {
        "states": episodes.observations(decided),
        "propensity": episodes.propensity,
    }
    if episodes.choices is None:
        more["logged"] = np.asarray(episodes.action_values)
    else:
        more |= vars(episodes.choices.take(decided)) | {"logged": episodes.chosen}
    files = {REFERENCE_FILE: reference.to_bytes(**more)}

    groups = {"state_features": inputs.state_features}
    if inputs.action_space.finite and "possible_actions" in table.column_names:
        groups["possible_actions"] = inputs.action_features
    keys: set[int] = set()
    for field, features in groups.items():
        # Only where the sample has rare values are all the logs read for them.
        if with_rare := [each for each in features if _rare_values(table, field, each)]:
            for block in dataset.stream(np.ones(len(dataset), dtype=bool), [field]):
                for feature in with_rare:
                    values = _rare_values(block, field, feature)[: max(_MAX_RARE - len(keys), 0)]
                    keys.update(rare_key(field, feature.name, value) for value in values)
    return files | {RARE_FILE: write_keys(keys)} if keys else files


def reference_for(sample: bytes, bundle: Bundle) -> bytes:
    """The bundle's own file, from the run's: with its actions, and without the model's inputs."""
    logged = Reference.from_bytes(sample)
    with np.load(io.BytesIO(sample)) as stored:
        arrays = dict(stored)
    actions, probability = _act(bundle, arrays)
    ratio = probability / arrays["propensity"]
    is_reweighted = bool(np.isfinite(ratio).all() and ratio.any())
    ratio = ratio if is_reweighted else logged.ratio
    fitted = [(Bins.fit(name, column, "action"), column) for name, column in actions.items()]
    codes = np.column_stack([logged.codes, *(bins.codes(column) for bins, column in fitted)])
    columns = [*logged.header.columns, *(bins for bins, _ in fitted)]
    if is_reweighted and logged.step.any():
        earlier = _earlier_ratios(ratio, logged.step)
        for bins, column in zip(columns, codes.T, strict=True):
            weight = ratio if bins.role == "reward" else logged.ratio
            statistics = bins.statistics(column, column)
            bins.follows_actions = _depends_on(statistics, earlier, weight, logged)
    header = logged.header.model_copy(
        update={"columns": columns, "reward_is_reweighted": is_reweighted}
    )
    return replace(logged, header=header, codes=codes, ratio=ratio).to_bytes()


def _rare_values(table: pa.Table, field: str, feature: Feature) -> list[str]:
    if feature.categories is None:
        return []
    structs = table[field] if field == "state_features" else pc.list_flatten(table[field])
    distinct = pc.unique(feature_columns(structs, [feature])[feature.name]).drop_null()
    is_known = pc.is_in(distinct, pa.array(feature.categories, pa.string()))
    return sorted(distinct.filter(pc.invert(is_known)).to_pylist())


def _act(bundle: Bundle, arrays: dict[str, np.ndarray]) -> tuple[dict[str, Column], Floats]:
    """An action drawn in each state, and the bundle's probability of the logged one."""
    inputs, states, rng = bundle.manifest.inputs, arrays["states"], np.random.default_rng(0)
    if not bundle.action_space.finite:
        policy = bundle.distribution(states)
        density = np.full(len(states), np.nan)
        if policy.std:
            density = np.exp(policy.log_density(arrays["logged"]))
        return action_columns(inputs.action_features, policy.sample(rng)), density
    choices = Choices(arrays["offsets"], arrays["candidates"])
    chunks = np.array_split(np.arange(len(states)), len(states) // _STATES_AT_ONCE + 1)
    chance = np.concatenate([bundle.score(states[rows], choices.take(rows))[1] for rows in chunks])
    # The first of independent exponential clocks, each with its own rate, is a draw by those rates.
    order = np.lexsort((-chance / rng.exponential(size=len(chance)), owners_of(choices.offsets)))
    drawn = choices.candidates[order[choices.offsets[:-1]]]
    if drawn.ndim == 1:
        return {"action": pa.array(inputs.actions).take(drawn)}, chance[arrays["logged"]]
    return action_columns(inputs.action_features, drawn), chance[arrays["logged"]]


def _earlier_ratios(ratio: Floats, step: Ints) -> Floats:
    """How much more the policy likes the last few logged actions than the behavior policy did."""
    total = np.zeros(len(ratio))
    for lag in range(1, _LAGS + 1):
        rows = np.flatnonzero(step >= lag)
        total[rows] += ratio[rows - lag] - 1
    return total


def _depends_on(statistics: Floats, earlier: Floats, weight: Floats, logged: Reference) -> bool:
    """Whether a column goes with the earlier actions. Those were random, so then they moved it."""
    counts = np.bincount(logged.step, weight).clip(1e-12)[:, None]
    centered = (
        statistics - (sum_by(logged.step, statistics * weight[:, None]) / counts)[logged.step]
    )
    scores = sum_by(logged.unit, centered * (earlier * weight)[:, None])
    errors = np.sqrt(np.square(scores).sum(axis=0)) + 1e-9
    critical = -ndtri(_FOLLOWS_ALPHA / 2 / statistics.shape[1])
    return bool(np.any(np.abs(scores.sum(axis=0)) > critical * errors))

"""Minari data sets on disk, read with the minari library. Nothing is downloaded.

Features and actions are named as `collect` names them, so that a policy that was trained on the
data set can be rolled out in its environment.
"""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from reagent_lite.data.values import MAX_FEATURES
from reagent_lite.errors import InputError
from reagent_lite.timeline.formats.converted import Converted, in_tables
from reagent_lite.timeline.ingest.columns import MAX_ACTIONS

FILE_NAMES = ("metadata.json", "main_data.hdf5")
NAMESPACE_FILE = "namespace_metadata.json"
"""It lies beside the data sets of a namespace, and holds no rows."""
_DAMAGED = (AssertionError, OSError, LookupError, TypeError, ValueError, RuntimeError)


def minari_metadata(folder: Path) -> Path | None:
    """The metadata.json of the data set in `folder`, or None if it holds no Minari data set."""
    for path in (folder / "metadata.json", folder / "data" / "metadata.json"):
        try:
            if {"minari_version", "total_episodes"} <= set(json.loads(path.read_bytes())):
                return path
        except (OSError, ValueError, TypeError):
            continue
    return None


def convert(folder: Path) -> Converted:
    with _reading(folder):
        dataset = _load(folder)
        empty = _rows(dataset, dataset[0]).slice(0, 0) if len(dataset) else pa.record_batch({})

    def batches() -> Iterator[pa.RecordBatch]:
        steps = 0
        with _reading(folder):
            for episode in dataset.iterate_episodes():
                steps += len(episode)
                yield _rows(dataset, episode)
            if steps != dataset.total_steps:
                raise ValueError(f"it gives {steps:,} of its {dataset.total_steps:,} steps")

    def locate(row: int) -> str:
        for episode in dataset.iterate_episodes():
            if row <= len(episode):
                break
            row -= len(episode)
        return f"{folder}, episode {episode.id}, step {row - 1}"

    return Converted(locate, empty.schema, lambda: in_tables(batches()))


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"The Minari data set {folder} {error}") from error
    except ImportError as error:
        raise InputError(
            f"{folder} is a Minari data set. To read it, run: pip install 'reagent-lite[minari]'"
        ) from error
    except _DAMAGED as error:
        raise InputError(
            f"Cannot read the Minari data set {folder}: {str(error).rstrip('.')}. "
            "Download or create it again."
        ) from error


def _load(folder: Path) -> Any:
    from minari import MinariDataset

    metadata = json.loads((folder / "metadata.json").read_bytes())
    # To find a space that is not stated, minari imports and calls whatever `env_spec` names.
    if not {"observation_space", "action_space"} <= set(metadata):
        raise InputError(
            "does not state its spaces, and finding them would run code that it names. If you "
            "trust it, add observation_space and action_space to its metadata.json, as "
            "minari.serialization.serialize_space gives them."
        )
    return MinariDataset(folder)


def _rows(dataset: Any, episode: Any) -> pa.RecordBatch:
    """One row a step. There is one more observation than there are steps."""
    steps = np.arange(len(episode))
    states = _struct(_columns(dataset.observation_space, episode.observations))
    # The last row's `terminal` is false after a truncation, which is how our logs say so too.
    columns = {
        "mdp_id": pa.repeat(f"{dataset.id}/{episode.id}", len(steps)),
        "sequence_number": steps,
        "state_features": states[:-1],
        "next_state_features": states[1:],
        "reward": np.asarray(episode.rewards, np.float64).reshape(len(steps)),
        "terminal": np.asarray(episode.terminations, bool).reshape(len(steps)),
    }
    return pa.record_batch(columns | _action_columns(dataset.action_space, episode.actions))


def _action_columns(space: Any, actions: Any) -> dict[str, pa.Array]:
    from gymnasium import spaces

    parts = _columns(space, actions)
    continuous = [pa.types.is_floating(part.type) for part in parts.values()]
    if all(continuous):
        return {"action": _struct(parts)}
    if any(continuous):
        raise InputError(
            f"has the action space {space}, which is partly discrete and partly continuous. "
            "An action must be one or the other."
        )
    rows = zip(*(part.to_pylist() for part in parts.values()), strict=True)
    columns = {"action": pa.array(["|".join(map(str, row)) for row in rows], pa.string())}
    if isinstance(space, spaces.Discrete) and space.n <= MAX_ACTIONS:
        # Actions that the data set never took were possible all the same.
        names = pa.scalar([str(space.start + index) for index in range(space.n)])
        columns["possible_actions"] = pa.repeat(names, len(columns["action"]))
    return columns


def _columns(space: Any, values: Any, path: str = "") -> dict[str, pa.Array]:
    """A column for each number or text in a space, by dotted name."""
    from gymnasium import spaces

    prefix = f"{path}." if path else ""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        columns: dict[str, pa.Array] = {}
        for key, part in parts:
            columns |= _columns(part, values[key], f"{prefix}{key}")
        return columns
    if isinstance(space, spaces.Text):
        return {path or "0": pa.array(values, pa.string())}
    size = math.prod(space.shape)
    if size > MAX_FEATURES:
        raise InputError(
            f"has a space of shape {space.shape}, which is past the limit of {MAX_FEATURES:,} "
            "features. Images are not supported: log an embedding of each instead."
        )
    dtype = np.float64 if np.issubdtype(space.dtype, np.floating) else np.int64
    matrix = np.asarray(values, dtype).reshape(len(values), size)
    names = [path or "0"] if size == 1 else [f"{prefix}{index}" for index in range(size)]
    return {name: pa.array(column) for name, column in zip(names, matrix.T, strict=True)}


def _struct(columns: dict[str, pa.Array]) -> pa.StructArray:
    return pa.StructArray.from_arrays(list(columns.values()), list(columns))

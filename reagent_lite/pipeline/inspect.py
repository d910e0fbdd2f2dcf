"""The `inspect` command."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from reagent_lite.arrays import Floats
from reagent_lite.console import note
from reagent_lite.cpe.policies import probabilities_from_column
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.dataset import ARRAY_COLUMNS, Dataset
from reagent_lite.data.episodes import Episodes
from reagent_lite.errors import InputError
from reagent_lite.inspection.examine import examine
from reagent_lite.inspection.findings import Inspection, is_inspection
from reagent_lite.inspection.page import write_inspection
from reagent_lite.normalization import Normalization, fit_normalization
from reagent_lite.output import PathLike, atomic_folder
from reagent_lite.settings import SettingsLike, load_settings
from reagent_lite.timeline import LogSource, open_transitions

_FEWEST_ROWS, _MOST_ROWS = 100, 200_000
_MOST_VALUES = 12_000_000  # rows times inputs: bounds the time, as `memory_gb` does the space


def inspect(
    data: LogSource, output: PathLike, *, trust: Collection[str] = (), settings: SettingsLike = None
) -> Inspection:
    """Say whether logs suit reinforcement learning, in `inspect.json` and `inspect.html`.

    `trust` names features that are known before the action, and so are never taken for leaks.
    """
    settings = load_settings(settings)
    trust = [trust] if isinstance(trust, str) else trust
    with atomic_folder(output, is_inspection) as folder:
        with open_transitions(data, settings) as transitions:
            dataset = Dataset(transitions)
            everything = np.ones(len(dataset), dtype=bool)
            _check(dataset, dataset.rows(everything), trust)
            normalization = fit_normalization(dataset, everything, settings)
            most = _rows_to_examine(dataset, normalization, settings.memory_gb)
            columns = [*ARRAY_COLUMNS, "action_probabilities"]
            table = dataset.read(dataset.sample(everything, most), columns)
        episodes = to_episodes(table, normalization.inputs)
        distribution = _distribution(table, episodes)
        del table
        note(f"Inspecting {episodes.rows:,} rows in {len(episodes):,} episodes")
        inspection = examine(
            episodes,
            normalization,
            distribution,
            trusted=trust,
            manifest=dataset.manifest,
            seed=settings.seed,
        )
        write_inspection(folder, inspection)
    return inspection


def _check(dataset: Dataset, rows: int, trust: Collection[str]) -> None:
    if rows < _FEWEST_ROWS:
        raise InputError(
            f"The logs have {rows} decisions, and a model cannot be fitted and scored on fewer "
            f"than {_FEWEST_ROWS}. Gather more."
        )
    for name in trust:
        if name not in dataset.manifest.table.state_features:
            raise InputError(f"--trust names {name!r}, which is not a state feature of these logs.")


def _rows_to_examine(dataset: Dataset, normalization: Normalization, memory_gb: float) -> int:
    inputs = normalization.inputs
    width = 8 + sum(each.width for each in normalization.state) + min(len(inputs.actions), 256)
    # The dataset counts raw features. The models work on their flags too, and on hidden layers.
    raw = 8 + len(inputs.state_features)
    fit = dataset.rows_that_fit(memory_gb) * raw // (raw + width + 30)
    return max(min(_MOST_ROWS, _MOST_VALUES // width, fit), 10 * _FEWEST_ROWS)


def _distribution(table: pa.Table, episodes: Episodes) -> Floats | None:
    """The logger's chance of each candidate of each row, if every row gives that."""
    if "action_probabilities" not in table.column_names or episodes.choices is None:
        return None
    every_row = np.arange(episodes.rows)
    chances = probabilities_from_column(
        table, "action_probabilities", episodes, needed=every_row[:0]
    )
    chances = chances[: episodes.choices.offsets[episodes.rows]]
    return None if np.isnan(chances).any() else chances

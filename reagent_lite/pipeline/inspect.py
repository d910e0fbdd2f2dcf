"""The `inspect` command."""

import logging
from collections.abc import Collection

import numpy as np
import pyarrow as pa

from reagent_lite.arrays import Bools, Floats
from reagent_lite.cpe.censoring import find_censoring
from reagent_lite.cpe.policies import probabilities_from_column
from reagent_lite.cpe.recurring_units import describe_ids, find_recurring_ids, unit_advice
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.dataset import ARRAY_COLUMNS, Dataset
from reagent_lite.data.episodes import Episodes
from reagent_lite.errors import InputError
from reagent_lite.inspection.examine import examine
from reagent_lite.inspection.findings import Inspection, Reason, is_inspection, write_inspection
from reagent_lite.normalization import Normalization, fit_normalization
from reagent_lite.output import PathLike, atomic_folder
from reagent_lite.settings import Settings, SettingsLike, load_settings
from reagent_lite.timeline import LogSource, open_transitions

_log = logging.getLogger(__name__)

_MIN_ROWS, _MAX_ROWS = 100, 200_000
_MAX_VALUES = 12_000_000  # rows times inputs: bounds the time, as `memory_gb` does the memory


def inspect(
    data: LogSource,
    output: PathLike | None = None,
    *,
    trust: Collection[str] = (),
    settings: SettingsLike = None,
) -> Inspection:
    """Say whether logs suit reinforcement learning, before any training.

    Args:
        data: Logs (files, folders, globs or a DataFrame), or a folder of transitions.
        output: A folder to write `inspect.json` and `inspect.html` to. If earlier steps matter,
            it also gets a `settings.yaml` that adds `history.steps` to `settings`.
        trust: Features that are known before the action, and so are never reported as leaks.
        settings: Settings, a mapping of them, or the path of a YAML file.

    Returns:
        The verdict (`sequential`, `bandit` or `no_signal`), its reasons, and what was measured
        of each feature and action. A notebook shows it as a page.

    Example:
        >>> inspection = rl.inspect("logs.parquet")
        >>> print(inspection.verdict, [reason.text for reason in inspection.reasons])
    """
    settings = load_settings(settings)
    trust = [trust] if isinstance(trust, str) else trust
    if output is None:
        return _inspect(data, trust, settings)
    with atomic_folder(output, is_inspection) as folder:
        inspection = _inspect(data, trust, settings)
        write_inspection(folder, inspection, settings)
    return inspection


def _inspect(data: LogSource, trust: Collection[str], settings: Settings) -> Inspection:
    with open_transitions(data, settings) as transitions:
        dataset = Dataset(transitions)
        everything = np.ones(len(dataset), dtype=bool)
        _check(dataset, dataset.rows(everything), trust)
        normalization = fit_normalization(dataset, everything, settings)
        chosen = dataset.sample(everything, _max_rows(dataset, normalization, settings.memory_gb))
        table = dataset.read(chosen, [*ARRAY_COLUMNS, "action_probabilities"])
        faults = _faults(dataset, chosen, settings)
    episodes = to_episodes(table, normalization.inputs)
    distribution = _logged_distribution(table, episodes)
    del table
    _log.info(f"Inspecting {episodes.rows:,} rows in {len(episodes):,} episodes")
    inspection = examine(
        episodes,
        normalization,
        distribution,
        trusted=trust,
        manifest=dataset.manifest,
        seed=settings.seed,
        history_steps=settings.history.steps,
    )
    return inspection.model_copy(update={"reasons": [*inspection.reasons, *faults]})


def _faults(dataset: Dataset, chosen: Bools, settings: Settings) -> list[Reason]:
    """What `evaluate` will find of the logs. The timeline's own warnings cover late feedback."""
    found = [
        (each.code, f"{each.cause} {each.mend}")
        for each in find_censoring(dataset, settings)
        if each.code != "late_feedback"
    ]
    for name, ids in find_recurring_ids(dataset, chosen).items():
        found.append(("recurring_units", f"{describe_ids(name, ids)} {unit_advice(name)}"))
    return [
        Reason(code=code, text=text, warning=True)
        for code, text in found
        if code not in settings.gate.accept
    ]


def _check(dataset: Dataset, rows: int, trust: Collection[str]) -> None:
    if rows < _MIN_ROWS:
        raise InputError(
            f"The logs have {rows} decisions, and a model cannot be fitted and scored on fewer "
            f"than {_MIN_ROWS}. Gather more."
        )
    features = dataset.manifest.table.state_features
    for name in trust:
        is_derived = name.endswith(")") and name.partition("(")[2][:-1] in features
        if name not in features and not is_derived:
            raise InputError(f"--trust names {name!r}, which is not a state feature of these logs.")


def _max_rows(dataset: Dataset, normalization: Normalization, memory_gb: float) -> int:
    inputs = normalization.inputs
    width = 8 + sum(each.width for each in normalization.state) + min(len(inputs.actions), 256)
    # The dataset budgets for raw features. The models also hold normalized ones and hidden layers.
    raw = 8 + len(inputs.state_features)
    rows_that_fit = dataset.rows_that_fit(memory_gb) * raw // (raw + width + 30)
    return max(min(_MAX_ROWS, _MAX_VALUES // width, rows_that_fit), 10 * _MIN_ROWS)


def _logged_distribution(table: pa.Table, episodes: Episodes) -> Floats | None:
    """The behavior policy's probability of each candidate of each row, if every row has that."""
    if "action_probabilities" not in table.column_names or episodes.choices is None:
        return None
    no_rows = np.empty(0, dtype=np.int64)
    distribution = probabilities_from_column(
        table, "action_probabilities", episodes, needed=no_rows
    )
    distribution = distribution[: episodes.choices.offsets[episodes.rows]]
    return None if np.isnan(distribution).any() else distribution

"""The `normalize` command."""

from reagent_lite.data.dataset import Dataset
from reagent_lite.data.split import split_episodes
from reagent_lite.normalization import Normalization, fit_normalization
from reagent_lite.output import PathLike, atomic_file
from reagent_lite.settings import Settings, SettingsLike, load_settings
from reagent_lite.timeline import LogSource, open_transitions


def normalize(
    data: LogSource, output: PathLike | None = None, *, settings: SettingsLike = None
) -> Normalization:
    """Fit the transform of each feature on the training episodes, as `train_offline` would.

    Args:
        data: Logs (files, folders, globs or a DataFrame), or a folder of transitions.
        output: A JSON file to write the result to.
        settings: Settings, a mapping of them, or the path of a YAML file.

    Returns:
        The model's inputs and their transforms. `rows()` gives a line about each feature.

    Example:
        >>> for row in rl.normalize("logs.parquet").rows():
        ...     print(row.feature, row.kind, row.why)
    """
    settings = load_settings(settings)
    if output is None:
        return _fit(data, settings)
    with atomic_file(output) as file:
        normalization = _fit(data, settings)
        file.write_text(normalization.model_dump_json(indent=2), encoding="utf-8")
    return normalization


def _fit(data: LogSource, settings: Settings) -> Normalization:
    with open_transitions(data, settings) as transitions:
        dataset = Dataset(transitions)
        return fit_normalization(dataset, split_episodes(dataset, settings.split).train, settings)

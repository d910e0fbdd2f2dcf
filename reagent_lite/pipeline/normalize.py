"""The `normalize` command."""

from reagent_lite.data.dataset import Dataset
from reagent_lite.data.split import split_episodes
from reagent_lite.normalization import Normalization, fit_normalization
from reagent_lite.output import PathLike, atomic_file
from reagent_lite.settings import SettingsLike, load_settings
from reagent_lite.timeline import LogSource, open_transitions


def normalize(data: LogSource, output: PathLike, *, settings: SettingsLike = None) -> Normalization:
    """Derive the transforms that `train` would, from the training episodes, and write them."""
    settings = load_settings(settings)
    with atomic_file(output) as file, open_transitions(data, settings) as transitions:
        dataset = Dataset(transitions)
        training = split_episodes(dataset, settings.split).train
        normalization = fit_normalization(dataset, training, settings)
        file.write_text(normalization.model_dump_json(indent=2), encoding="utf-8")
    return normalization

"""The `normalize` command."""

from reagent_lite.dataset.catalog import Catalog
from reagent_lite.dataset.split import split_episodes
from reagent_lite.normalization import Normalization, fit_normalization
from reagent_lite.output import PathLike, whole_file
from reagent_lite.settings import SettingsLike, load_settings
from reagent_lite.timeline import LogSource, open_transitions


def normalize(data: LogSource, output: PathLike, *, settings: SettingsLike = None) -> Normalization:
    """Derive the transforms that `train` would, from the training episodes, and write them."""
    settings = load_settings(settings)
    with whole_file(output) as file, open_transitions(data, settings) as transitions:
        catalog = Catalog(transitions)
        training = split_episodes(catalog, settings.split).train
        normalization = fit_normalization(catalog, training, settings)
        file.write_text(normalization.model_dump_json(indent=2), encoding="utf-8")
    return normalization

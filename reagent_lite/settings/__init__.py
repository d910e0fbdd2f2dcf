"""One typed, validated tree of settings."""

from reagent_lite.settings.load import SettingsLike, layered, load_settings, to_yaml
from reagent_lite.settings.tree import Settings

__all__ = ["Settings", "SettingsLike", "layered", "load_settings", "to_yaml"]

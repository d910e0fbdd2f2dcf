"""Logs in other formats than Parquet, JSON Lines and CSV, converted to ordinary rows."""

from reagent_lite.timeline.formats.converted import Converted
from reagent_lite.timeline.formats.minari_dataset import minari_metadata
from reagent_lite.timeline.formats.recognize import SUFFIXES, convert

__all__ = ["SUFFIXES", "Converted", "convert", "minari_metadata"]

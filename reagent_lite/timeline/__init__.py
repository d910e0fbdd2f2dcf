"""Logs to transitions: reading, checks, late rewards and the episode rules, on two engines."""

from reagent_lite.timeline.job import build_timeline
from reagent_lite.timeline.manifest import Manifest, TableSchema
from reagent_lite.timeline.sources import LogSource
from reagent_lite.timeline.transitions import Transitions, open_transitions

__all__ = [
    "LogSource",
    "Manifest",
    "TableSchema",
    "Transitions",
    "build_timeline",
    "open_transitions",
]

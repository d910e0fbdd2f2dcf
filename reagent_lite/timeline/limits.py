"""Limits on input, far above real use, so that a wrong file is refused before it fills memory."""

from reagent_lite.data.values import MAX_DEPTH as MAX_NESTING
from reagent_lite.data.values import MAX_FEATURES
from reagent_lite.timeline.columns import MAX_ACTIONS
from reagent_lite.timeline.files import MAX_LINE_BYTES

__all__ = ["MAX_ACTIONS", "MAX_FEATURES", "MAX_LINE_BYTES", "MAX_NESTING"]

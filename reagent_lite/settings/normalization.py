"""Settings of the per-feature transforms."""

from reagent_lite.settings.base import Section


class NormalizationSettings(Section):
    """How a transform is chosen for each feature."""

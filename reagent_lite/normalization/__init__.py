"""A transform for each feature. `module` applies them in torch; nothing else here needs it."""

from reagent_lite.normalization.fit import fit_normalization, fit_table
from reagent_lite.normalization.transforms import Normalization, Transform

__all__ = ["Normalization", "Transform", "fit_normalization", "fit_table"]

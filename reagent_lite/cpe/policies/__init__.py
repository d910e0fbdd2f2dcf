"""Where a target policy's probabilities come from: a bundle, a function, or a log column."""

from reagent_lite.cpe.policies.bundle import BundleSource
from reagent_lite.cpe.policies.column import ColumnSource, probabilities_from_column
from reagent_lite.cpe.policies.function import FunctionSource, PolicyFunction
from reagent_lite.cpe.policies.source import Source, lists_its_actions

__all__ = [
    "BundleSource",
    "ColumnSource",
    "FunctionSource",
    "PolicyFunction",
    "Source",
    "lists_its_actions",
    "probabilities_from_column",
]

"""The `_manifest.json` of a folder of transitions."""

from typing import Literal

from pydantic import BaseModel

from reagent_lite.schema import ActionKind

FORMAT_VERSION = 1
FILE_NAME = "_manifest.json"

FeatureType = Literal["number", "boolean", "text"]


class TableSchema(BaseModel):
    action_kind: ActionKind
    state_features: dict[str, FeatureType]
    action_features: dict[str, FeatureType] = {}
    actions: list[str] = []
    """Every discrete action that was taken or possible, sorted."""
    metrics: list[str] = []

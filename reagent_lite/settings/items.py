"""Settings of the item table."""

import os
from typing import Any

from pydantic import field_validator

from reagent_lite.settings.base import Section


class Items(Section):
    """A table of item features. With one, `action` and `possible_actions` hold ids."""

    path: str | None = None
    """A table with a row for each item, in any format that logs may have; or a run or a bundle."""
    key: str = "item_id"
    """Its column of ids."""

    @field_validator("path", mode="before")
    @classmethod
    def _path_as_text(cls, path: Any) -> Any:
        return os.fspath(path) if isinstance(path, os.PathLike) else path

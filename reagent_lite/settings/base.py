"""What every section of the settings shares."""

import re
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

_SECONDS = {"ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_SECONDS |= {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}


class Section(BaseModel):
    # Numbers become text where text is wanted, since YAML reads a column named 0 as a number.
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_booleans_as_numbers(cls, given: object) -> object:
        for name, value in given.items() if isinstance(given, dict) else ():
            field = cls.model_fields.get(name)
            if field and isinstance(value, bool) and "bool" not in str(field.annotation):
                raise ValueError(f"{name} cannot be {str(value).lower()}; quote it if it is a name")
        return given


def _seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([a-z]*)\s*", value.lower())
    if match:
        unit = match[2] or "s"
        scale = _SECONDS.get(unit) or _SECONDS.get(unit.removesuffix("s"))
        if scale:
            return float(match[1]) * scale
    raise ValueError("give a number, or a duration such as 30s, 15m, 12h or 7d")


Duration = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]
"""Seconds where time is a timestamp, else the units of `sequence_number`."""

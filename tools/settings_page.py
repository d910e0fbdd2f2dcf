"""Rewrites the tables of docs/settings.md from the settings' own definitions.

python -m tools.settings_page
"""

import json
import typing
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from reagent_lite.settings import Settings

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
_FIRST_HEADING = "## Top level"


def _section(field: FieldInfo) -> type[BaseModel] | None:
    kind = field.annotation
    return kind if isinstance(kind, type) and issubclass(kind, BaseModel) else None


def _choices(kind: object) -> list[object]:
    if typing.get_origin(kind) is typing.Literal:
        return list(typing.get_args(kind))
    if typing.get_origin(kind) is typing.Union:
        return [choice for part in typing.get_args(kind) for choice in _choices(part)]
    return []


def _table(model: type[BaseModel], prefix: str) -> Iterator[str]:
    yield "| key | default | meaning |\n| --- | --- | --- |"
    for name, field in model.model_fields.items():
        if not _section(field):
            default = json.dumps(field.get_default(call_default_factory=True)).strip('"')
            meaning = " ".join((field.description or "").split())
            if choices := _choices(field.annotation):
                meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
            meaning = meaning.strip().replace("|", "\\|")
            yield f"| `{prefix}{name}` | `{default}` | {meaning} |"


def page() -> str:
    lines = [PAGE.read_text().partition(_FIRST_HEADING)[0] + _FIRST_HEADING, ""]
    lines += _table(Settings, "")
    for name, field in Settings.model_fields.items():
        if section := _section(field):
            about = " ".join((section.__doc__ or "").split())
            lines += ["", f"## {name}", "", about, "", *_table(section, f"{name}.")]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())

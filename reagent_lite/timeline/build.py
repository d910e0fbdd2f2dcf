"""The timeline job."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

from reagent_lite.output import PathLike, whole_folder
from reagent_lite.settings import Settings, SettingsLike, load_settings
from reagent_lite.timeline.manifest import FILE_NAME, Manifest, is_transitions


class Table(Protocol):
    """A pandas or Arrow table, or any other that speaks the Arrow stream protocol."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


LogSource = PathLike | Sequence[PathLike] | Table


def timeline_settings(settings: Settings, *, stated_only: bool = False) -> dict[str, Any]:
    """The settings that shape transitions, by dotted key."""
    sections = {"one_step", "columns", "logs", "episodes", "feedback", "reward"}
    tree = settings.model_dump(mode="json", include=sections, exclude_unset=stated_only)
    flat = {"one_step": tree.pop("one_step")} if "one_step" in tree else {}
    return flat | {f"{name}.{key}": value for name in tree for key, value in tree[name].items()}


def build_timeline(
    logs: LogSource,
    output: PathLike,
    *,
    engine: Literal["local", "spark"] = "local",
    feedback: LogSource | None = None,
    settings: SettingsLike = None,
) -> Manifest:
    """Turn logs into a folder of transitions."""
    from reagent_lite.timeline.in_memory import run

    settings = load_settings(settings)
    with whole_folder(output, is_transitions) as folder:
        manifest = run(logs, folder, settings)
        manifest.settings = timeline_settings(settings)
        (folder / FILE_NAME).write_text(manifest.model_dump_json(indent=2))
    return manifest

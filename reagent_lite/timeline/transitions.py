"""Opening `DATA`, which is either a folder of transitions or raw logs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from reagent_lite.data.items import ItemTable
from reagent_lite.errors import InputError
from reagent_lite.output import scratch_folder
from reagent_lite.settings import Settings, SettingsLike, layered, load_settings
from reagent_lite.timeline.ingest.sources import LogSource
from reagent_lite.timeline.job import run_job
from reagent_lite.timeline.manifest import FILE_NAME, Manifest, read_manifest, timeline_settings


@dataclass(frozen=True)
class Transitions:
    """A folder of transitions. No episode spans two files, and its rows are in order."""

    path: Path
    manifest: Manifest

    @property
    def files(self) -> list[Path]:
        return [self.path / name for name in self.manifest.files]


@contextmanager
def open_transitions(
    data: LogSource, settings: SettingsLike = None, default_items: ItemTable | None = None
) -> Iterator[Transitions]:
    """A folder of transitions as it is, or raw logs as transitions in a temporary folder.

    `default_items` is the table for the ids of raw logs that come with no other.
    """
    settings = load_settings(settings)
    folder = _folder_of_transitions(data)
    if folder:
        transitions = Transitions(folder, read_manifest(folder))
        _check(transitions, settings)
        yield transitions
        return
    if not settings.history.steps:
        # This keeps the arrival times of rewards, for a bundle or a value model with a history.
        settings = layered(settings, {"history.steps": 1})
    with scratch_folder() as scratch:
        folder = scratch / "transitions"
        yield Transitions(folder, run_job(data, folder, settings, default_items=default_items))


def _folder_of_transitions(data: LogSource) -> Path | None:
    paths = data if isinstance(data, list | tuple) else [data]
    for path in paths:
        if isinstance(path, str | os.PathLike) and (Path(path) / FILE_NAME).is_file():
            if len(paths) > 1:
                raise InputError(
                    f"{path} is a folder of transitions, which cannot be joined with other data. "
                    "Give it alone, or run `reagent-lite timeline` on all the logs together."
                )
            return Path(path)
    return None


def _check(transitions: Transitions, settings: Settings) -> None:
    for file in transitions.files:
        if not file.is_file():
            raise InputError(f"{file} is missing. Run `reagent-lite timeline` again.")
    built, defaults = transitions.manifest.settings, timeline_settings(Settings())
    stated = timeline_settings(settings, stated_only=True)
    if stated == defaults:  # a run's config.yaml lists every key, though nobody chose these
        return
    for key, value in stated.items():
        was = built.get(key, defaults.get(key))
        if value != was:
            raise InputError(
                f"{transitions.path} was built with {key}={was!r}, so {key}={value!r} would have "
                "no effect. Leave that setting out, or give the raw logs instead."
            )

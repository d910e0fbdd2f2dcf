"""The `manifest.json` of a bundle."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from reagent_lite.bundle.exploration import Exploration
from reagent_lite.data.items import BUNDLE_FILE
from reagent_lite.data.schema import Schema
from reagent_lite.errors import InputError, newer_format
from reagent_lite.output import PathLike, contents

FORMAT_VERSION = 2
"""The newest version that can be read. A bundle is written in the oldest that can hold it."""
MANIFEST_FILE = "manifest.json"
GRAPH_FILE = "policy.onnx"
SEEN_FILE = "seen_episodes.npy"
REFERENCE_FILE = "reference.npz"
ITEMS_FILE = BUNDLE_FILE
RARE_FILE = "rare_categories.npy"


class TrainedOn(BaseModel):
    """The data behind a policy. `SEEN_FILE` lists the episodes that it was trained or chosen on."""

    fingerprint: str
    """The fingerprint in the transitions' manifest."""
    split: dict[str, Any]
    """The `split` settings."""
    episodes: dict[str, int]
    """The number of episodes in the train, validation and test splits."""


class BundleManifest(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())

    format: Literal["reagent-lite bundle"] = "reagent-lite bundle"
    format_version: int = 1
    model_version: str
    algorithm: str
    gamma: float
    time_unit: float | None = None
    inputs: Schema
    exploration: Exploration
    filter_threshold: float | None = None
    """When set, the graph also gives `imitation`, and `bcq_filter` is applied."""
    checksums: dict[str, str]
    """SHA-256 by file name."""
    trained_on: TrainedOn | None = None
    """None for a policy that never saw logs."""
    constraints: dict[str, float] = {}
    """The limits that it was trained to keep, which an evaluation checks."""


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def model_version(
    graph: bytes, inputs: Schema, exploration: Exploration, filter_threshold: float | None
) -> str:
    """A hash of the graph and of how it is served, so it is a checksum of those fields too."""
    # `text_format` stays out, so that a reader that does not know it computes the same hash.
    unhashed = {"__all__": {"text_format"}}
    hashed_inputs = inputs.model_dump(
        exclude_none=True, exclude={"state_features": unhashed, "action_features": unhashed}
    )
    rules = [hashed_inputs, exploration.model_dump(exclude_none=True)]
    return checksum(graph + json.dumps([*rules, filter_threshold], sort_keys=True).encode())[:16]


def find_bundle(path: PathLike) -> Path:
    """The bundle's real folder, given it, a link to it, or the run that holds it."""
    for folder in (Path(path), Path(path) / "policy"):
        if (folder / MANIFEST_FILE).is_file():
            return folder.resolve()
    raise InputError(
        f"{path} is not a bundle: it has no {MANIFEST_FILE}. "
        "Give a run folder, or the folder that `export` wrote."
    )


def read_manifest(folder: Path) -> BundleManifest:
    file = folder / MANIFEST_FILE
    try:
        stored = json.loads(file.read_bytes())
        version = stored.get("format_version") if isinstance(stored, dict) else None
        if not isinstance(version, int) or version <= FORMAT_VERSION:
            return BundleManifest.model_validate(stored)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{file} is not a bundle's manifest ({'.'.join(map(str, problem['loc']))}: "
            f"{problem['msg']}). Export the policy again."
        ) from error
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {file}: {error}. Export the policy again.") from error
    raise newer_format(file, version, FORMAT_VERSION)


def read_checked(folder: Path, manifest: BundleManifest, name: str) -> bytes:
    """One of a bundle's files, checked against its manifest."""
    file = folder / name
    try:
        content = file.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    if checksum(content) != manifest.checksums.get(name):
        raise InputError(f"{file} fails its checksum. Copy or export the bundle again.")
    return content


def is_bundle(folder: Path) -> bool:
    """Whether the folder holds a bundle and nothing else."""
    try:
        read_manifest(folder)
    except InputError:
        return False
    return contents(folder) <= {
        MANIFEST_FILE,
        GRAPH_FILE,
        SEEN_FILE,
        REFERENCE_FILE,
        RARE_FILE,
        ITEMS_FILE,
    }


def write_bundle(
    folder: Path,
    graph: bytes,
    *,
    inputs: Schema,
    exploration: Exploration,
    algorithm: str,
    gamma: float,
    time_unit: float | None = None,
    filter_threshold: float | None = None,
    trained_on: TrainedOn | None = None,
    constraints: Mapping[str, float] | None = None,
    seen: bytes | None = None,
    more_files: Mapping[str, bytes] | None = None,
) -> BundleManifest:
    files = {GRAPH_FILE: graph, **(more_files or {})}
    if seen:
        files[SEEN_FILE] = seen
    manifest = BundleManifest(
        format_version=max(inputs.format_version, 2 if constraints else 1),
        model_version=model_version(graph, inputs, exploration, filter_threshold),
        algorithm=algorithm,
        gamma=gamma,
        time_unit=time_unit,
        inputs=inputs,
        exploration=exploration,
        filter_threshold=filter_threshold,
        checksums={name: checksum(content) for name, content in files.items()},
        trained_on=trained_on,
        constraints=dict(constraints or {}),
    )
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    (folder / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
    return manifest

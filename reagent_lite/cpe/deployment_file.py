"""The `deployment.yaml` beside a report, which starts the live test that the report advises.

Its first line is a checksum of the rest. A file that fails it was edited or ramped, so it belongs
to the user, and no report replaces it.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from reagent_lite.bundle.manifest import MANIFEST_FILE, checksum, read_manifest
from reagent_lite.errors import InputError
from reagent_lite.locks import is_in_use

DEPLOYMENT_FILE = "deployment.yaml"
RAMP = (0.05, 0.25, 0.5, 1.0)


@dataclass(frozen=True)
class Arms:
    """The folders of the bundles. An arm without one is the caller's own system.

    Where the bundles lie does not make two reports differ.
    """

    candidate: Path | None = field(default=None, compare=False)
    control: Path | None = field(default=None, compare=False)


def deployment_text(arms: Arms, share: float, version: str | None, folder: Path) -> str | None:
    """The file's content for this folder; None if the bundles that were evaluated are gone."""
    bundles = [bundle for bundle in (arms.candidate, arms.control) if bundle]
    if not bundles or not all((bundle / MANIFEST_FILE).is_file() for bundle in bundles):
        return None
    if arms.candidate and read_manifest(arms.candidate).model_version != version:
        return None

    def arm(bundle: Path | None) -> dict[str, object]:
        if bundle is None:
            return {"caller": True}
        return {"bundle": Path(os.path.relpath(bundle, folder.resolve())).as_posix()}

    content = {
        "experiment": f"canary-{read_manifest(bundles[0]).model_version}",
        "arms": {"control": arm(arms.control), "candidate": arm(arms.candidate) | {"share": share}},
        "ramp": [share, *(each for each in RAMP if each > share)],
    }
    body = yaml.safe_dump(content, sort_keys=False, allow_unicode=True, default_flow_style=None)
    return f"{_first_line(body)}\n{body}"


def read_arms(folder: Path) -> Arms:
    """Those of the folder's file, if that is as its report wrote it."""
    body = _unchanged_body(folder)
    if body is None:
        return Arms()
    arms = yaml.safe_load(body)["arms"].items()
    bundles = {name: (folder / arm["bundle"]).resolve() for name, arm in arms if "bundle" in arm}
    return Arms(**bundles)


def why_it_must_stay(folder: Path) -> str | None:
    """Why the folder's deployment file may not be replaced; None if it may, or there is none."""
    if not (folder / DEPLOYMENT_FILE).exists():
        return None
    if is_in_use(folder):
        return "is being served"
    if _unchanged_body(folder) is None:
        return "was ramped or edited, or is not a report's"
    return None


def check_not_deployed(folder: Path) -> None:
    """Refuse to replace a report or a run on which live traffic may depend."""
    if why := why_it_must_stay(folder):
        raise InputError(
            f"{folder / DEPLOYMENT_FILE} {why}, so {folder} is left as it is. Choose another "
            "folder, or remove that file once nothing serves it."
        )


def _unchanged_body(folder: Path) -> str | None:
    try:
        first_line, _, body = (folder / DEPLOYMENT_FILE).read_text("utf-8").partition("\n")
    except (OSError, UnicodeError):
        return None
    return body if first_line == _first_line(body) else None


def _first_line(body: str) -> str:
    return f"# Written with report.json ({checksum(body.encode())[:12]}). Yours to edit."

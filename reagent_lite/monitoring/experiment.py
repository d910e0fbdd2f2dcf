"""What is being served: a deployment file or a plain bundle, with each arm's model."""

import logging
from dataclasses import dataclass
from pathlib import Path

from reagent_lite.bundle.manifest import (
    REFERENCE_FILE,
    BundleManifest,
    find_bundle,
    read_checked,
    read_manifest,
)
from reagent_lite.data.reference import Reference
from reagent_lite.errors import InputError
from reagent_lite.output import PathLike
from reagent_lite.serving.deployment import CALLER, Arm, Deployment, bundle_path, read_deployment
from reagent_lite.serving.watcher import is_deployment

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ArmModel:
    """The bundle of an arm. The caller has neither a folder nor a manifest."""

    folder: Path | None = None
    manifest: BundleManifest | None = None

    @property
    def version(self) -> str:
        return self.manifest.model_version if self.manifest else CALLER

    def reference(self) -> Reference | None:
        """None for the caller, an online run, and a bundle from before there were references."""
        if not (self.folder and self.manifest and REFERENCE_FILE in self.manifest.checksums):
            return None
        try:
            return Reference.from_bytes(read_checked(self.folder, self.manifest, REFERENCE_FILE))
        except InputError as error:  # the verdict, which may be a rollback, does not need it
            _log.warning("%s", error)
            return None


@dataclass(frozen=True)
class Experiment:
    path: Path
    deployment: Deployment | None
    """None for a plain bundle, which is then the control."""
    control: ArmModel
    candidate: ArmModel | None

    @property
    def name(self) -> str | None:
        return self.deployment.experiment if self.deployment else None

    @property
    def share(self) -> float:
        return self.deployment.candidate_share if self.deployment else 0.0

    @property
    def versions(self) -> dict[str, str]:
        """By arm."""
        arms = {"control": self.control, "candidate": self.candidate}
        return {name: arm.version for name, arm in arms.items() if arm}


def open_experiment(path: PathLike) -> Experiment:
    path = Path(path)
    if not is_deployment(path):
        return Experiment(path, None, _bundle(path), None)
    deployment = read_deployment(path)

    def model(arm: Arm) -> ArmModel:
        return ArmModel() if arm.bundle is None else _bundle(bundle_path(path, arm.bundle))

    control, candidate = model(deployment.arms.control), None
    if deployment.arms.candidate:
        try:
            candidate = model(deployment.arms.candidate)
        except InputError:
            if deployment.candidate_share:  # one that was rolled back may since have been deleted
                raise
    return Experiment(path, deployment, control, candidate)


def _bundle(path: Path) -> ArmModel:
    folder = find_bundle(path)
    return ArmModel(folder, read_manifest(folder))

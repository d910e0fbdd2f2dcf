"""`reagent-lite export`."""

from pathlib import Path

from reagent_lite.bundle.manifest import BundleManifest
from reagent_lite.exporting import export_checkpoint
from reagent_lite.output import PathLike
from reagent_lite.settings import SettingsLike, load_settings
from reagent_lite.training.plan import exploration_of
from reagent_lite.training.run import Run


def export(
    run: PathLike, output: PathLike, *, checkpoint: str | None = None, settings: SettingsLike = None
) -> BundleManifest:
    """Write a bundle of the run's chosen checkpoint, or of the one named.

    Of `settings` only `policy` counts; without it the run's own exploration is kept.
    """
    source = Run(run)
    policy = load_settings(settings).policy
    if not policy.model_dump(exclude_none=True):
        policy = source.plan.settings.policy
    exploration = exploration_of(policy, source.plan.normalization.inputs.action_kind)
    return export_checkpoint(source, source.checkpoint(checkpoint), Path(output), exploration)

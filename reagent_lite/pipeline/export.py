"""`reagent-lite export`."""

import logging
from pathlib import Path

from reagent_lite.bundle.manifest import BundleManifest
from reagent_lite.exporting import check_against_own_bundle, export_checkpoint
from reagent_lite.output import PathLike, claim
from reagent_lite.settings import SettingsLike, load_settings
from reagent_lite.training.encoder import EncoderFactory
from reagent_lite.training.run import Run

_log = logging.getLogger(__name__)


def export(
    run: PathLike,
    output: PathLike,
    *,
    checkpoint: str | None = None,
    settings: SettingsLike = None,
    encoder: EncoderFactory | None = None,
) -> BundleManifest:
    """Write a bundle of one of a run's checkpoints.

    Args:
        run: The folder that training wrote.
        output: The bundle's folder.
        checkpoint: A name such as `dqn-1step-5000`. By default, the one that the run chose.
        settings: Only `policy` is read, for the exploration. By default the run's own is kept.
        encoder: The factory of the run's custom encoder. The chosen checkpoint does not need it.

    Returns:
        The bundle's manifest, with its `model_version`.

    Example:
        >>> rl.export("runs/first", "runs/explorer", settings={"policy.epsilon": 0.2})
    """
    policy = load_settings(settings).policy
    with claim(output):
        source = Run(run, encoder)
        if not policy.model_dump(exclude_none=True):
            policy = source.plan.settings.policy
        exploration = source.plan.exploration_of(policy)
        if source.plan.settings.constraints and exploration != source.plan.exploration:
            _log.warning(
                "The run's limits were met with its own exploration, and this one may break them. "
                "Check the new bundle with `reagent-lite evaluate`."
            )
        weights = source.checkpoint(checkpoint)
        check_against_own_bundle(source, weights)
        return export_checkpoint(source, weights, Path(output), exploration)

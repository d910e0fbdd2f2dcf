"""A checkpoint to an ONNX bundle, checked against torch on logged rows."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reagent_lite.arrays import Floats, offsets_of
from reagent_lite.bundle.exploration import Exploration
from reagent_lite.bundle.manifest import BundleManifest, is_bundle, write_bundle
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.data.choices import Choices
from reagent_lite.errors import ModelError
from reagent_lite.output import atomic_folder
from reagent_lite.training.model import PolicyNetwork
from reagent_lite.training.plan import Checkpoint
from reagent_lite.training.run import Run

_OPSET = 18
_TOLERANCE = 1e-4  # relative; float32 sums in another order differ by about 1e-6


def export_checkpoint(
    run: Run, checkpoint: Checkpoint, output: Path, exploration: Exploration
) -> BundleManifest:
    policy, settings = run.policy(checkpoint), run.plan.settings
    with atomic_folder(output, is_bundle) as scratch:
        manifest = write_bundle(
            scratch,
            to_onnx(policy),
            inputs=policy.inputs.schema,
            exploration=exploration,
            algorithm=policy.recipe.algorithm,
            gamma=settings.gamma,
            time_unit=settings.time_unit,
            filter_threshold=policy.recipe.filter_threshold,
            trained_on=run.plan.trained_on,
            seen=run.seen(),
        )
        check_export(policy, Bundle(scratch), *run.probe())
    return manifest


def to_onnx(policy: PolicyNetwork) -> bytes:
    schema = policy.inputs.schema
    # Unequal sizes above 1, since the exporter would freeze a size of 1 and tie equal ones.
    choices = Choices(offsets_of(np.array([2, 1, 2])), np.zeros((5, len(schema.action_features))))
    arguments = policy.arguments(np.zeros((3, len(schema.state_features))), choices)
    batch, candidates = torch.export.Dim("batch"), torch.export.Dim("candidates")
    outputs = ["mean"] if policy.recipe.continuous else ["q_values"]
    if policy.recipe.filter_threshold is not None:
        outputs.append("imitation")
    chatter = logging.getLogger("torch.onnx")
    level = chatter.level
    chatter.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                policy,
                tuple(arguments.values()),
                input_names=list(arguments),
                output_names=outputs,
                dynamic_shapes=[{0: batch if n == "state" else candidates} for n in arguments],
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    finally:
        chatter.setLevel(level)
    assert program is not None
    model = program.model_proto
    # The exporter's notes hold source paths, which would make equal weights give unequal bundles.
    graph: Any = model.graph
    for part in (model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("metadata_props")
    return bytes(model.SerializeToString())


def check_export(
    policy: PolicyNetwork, bundle: Bundle, states: Floats, choices: Choices | None
) -> None:
    """Compare every output on the logged rows, on one row alone, and with all features missing."""
    first = None if choices is None else choices.take(np.array([0]))
    cases = [(states, choices), (states[:1], first), (np.full_like(states[:1], np.nan), first)]
    for case in cases:
        pairs = zip(policy.outputs(*case), bundle.outputs(*case), strict=True)
        for place, (wanted, got) in enumerate(pairs):
            unit = policy.scale.spread if place == 0 and choices is not None else 1.0
            gap = np.abs(wanted - got).max()
            if not gap <= _TOLERANCE * (unit + np.abs(wanted).max()):
                raise ModelError(
                    f"The exported graph differs from the trained network by {gap:.3g} on logged "
                    "rows, so no bundle was written. Check the versions of torch, onnxscript and "
                    "onnxruntime against constraints.txt."
                )

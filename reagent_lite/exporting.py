"""A checkpoint to an ONNX bundle, checked against torch on logged rows."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx_ir.passes.common import NameFixPass
from torch import Tensor, nn

from reagent_lite.arrays import Floats, offsets_of
from reagent_lite.bundle.exploration import Exploration
from reagent_lite.bundle.manifest import REFERENCE_FILE, BundleManifest, is_bundle, write_bundle
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.data.choices import Choices, take_choices
from reagent_lite.data.episodes import Episodes
from reagent_lite.data.history import observation_width, padding
from reagent_lite.data.schema import Schema
from reagent_lite.errors import InputError, ModelError
from reagent_lite.normalization import Normalization
from reagent_lite.output import atomic_folder
from reagent_lite.training.encoder import EncoderFactory, check_trainable, is_close
from reagent_lite.training.layers import Inputs
from reagent_lite.training.plan import Checkpoint
from reagent_lite.training.policy import PolicyNetwork
from reagent_lite.training.reference import reference_for
from reagent_lite.training.run import Run, probe_of

_OPSET = 18
_TOLERANCE = 1e-4  # relative; float32 sums in another order differ by about 1e-6
_EXPORTER_LOGGERS = (
    "torch.onnx",
    "torch.export",
    "torch._dynamo",
    "torch.fx.experimental.symbolic_shapes",
)


def export_checkpoint(
    run: Run, checkpoint: Checkpoint, output: Path, exploration: Exploration
) -> BundleManifest:
    """Write a bundle. Without the code of a custom encoder, the run's stored graph is used."""
    seen, policy = run.seen(), None
    if (tie_temperature := run.tie_temperature(checkpoint)) and exploration.epsilon is not None:
        exploration = exploration.model_copy(update={"tie_temperature": tie_temperature})
    graph = run.load_graph(checkpoint) if run.lacks_encoder else None
    if graph is None:
        policy = run.priced_policy(checkpoint)
        graph = to_onnx(policy)
    recipe, settings = run.plan.recipe(checkpoint.recipe), run.plan.settings
    with atomic_folder(output, is_bundle) as scratch:
        write = partial(
            write_bundle,
            scratch,
            graph,
            inputs=run.plan.normalization.inputs,
            exploration=exploration,
            algorithm=recipe.algorithm,
            gamma=settings.gamma,
            time_unit=settings.time_unit,
            filter_threshold=recipe.filter_threshold,
            trained_on=run.plan.trained_on,
            constraints=settings.constraints,
            seen=seen,
        )
        manifest, bundle = write(), Bundle(scratch)
        if policy is not None:  # a stored graph was checked when it was made
            check_export(policy, bundle, *run.probe())
        if files := run.reference_files():
            files[REFERENCE_FILE] = reference_for(files[REFERENCE_FILE], bundle)
            manifest = write(more_files=files)
    return manifest


def to_onnx(policy: PolicyNetwork) -> bytes:
    schema = policy.inputs.schema
    # Unequal sizes above 1, since the exporter would freeze a size of 1 and tie equal ones.
    choices = Choices(offsets_of(np.array([2, 1, 2])), np.zeros((5, len(schema.action_features))))
    arguments = policy.arguments(np.zeros((3, observation_width(schema))), choices)
    return _export(policy, arguments, policy.output_names)


def check_export(
    policy: PolicyNetwork, bundle: Bundle, states: Floats, choices: Choices | None
) -> None:
    """Compare every output on the logged rows, on one row alone, and with all features missing."""
    first = take_choices(choices, np.array([0]))
    cases = [(states, choices), (states[:1], first), (_all_missing(policy.inputs.schema), first)]
    for case in cases:
        outputs = policy.output_names, policy.outputs(*case), bundle.outputs(*case)
        for name, expected, actual in zip(*outputs, strict=True):
            unit = policy.q_value_unit if name == "q_values" else 1.0
            gap = np.abs(expected - actual).max()
            if not gap <= _TOLERANCE * (unit + np.abs(expected).max()):
                raise ModelError(
                    f"The exported graph differs from the trained network by {gap:.3g} on logged "
                    "rows, so no bundle was written. Check the versions of torch, onnxscript and "
                    "onnxruntime against constraints.txt."
                )


def check_against_own_bundle(run: Run, checkpoint: Checkpoint) -> None:
    """Find damage to the chosen checkpoint of a run that has no checksums.

    Its bundle does have them, and was exported from that checkpoint or, later, from another.
    """
    progress, _ = run.load_progress()
    if run.has_checksums or checkpoint != progress.chosen:
        return
    try:
        bundle = Bundle(run.folder / "policy")
    except InputError:
        return  # the user may be exporting again to replace it
    if bundle.manifest.inputs != run.plan.normalization.inputs:
        return  # it is another run's
    for each in [checkpoint, *progress.checkpoints]:
        policy = run.policy(each)
        if policy.recipe.filter_threshold == bundle.manifest.filter_threshold:
            with suppress(ModelError):
                check_export(policy, bundle, *run.probe())
                return
    raise run.damaged_weights(checkpoint, f"it does not give the outputs of {bundle.folder}")


def check_encoder(
    factory: EncoderFactory, normalization: Normalization, sample: Episodes, batch_size: int
) -> None:
    """Refuse, before any training, a custom encoder that could not be trained or served."""
    logged, _ = probe_of(sample)
    all_missing = _all_missing(normalization.inputs)
    states = Inputs(normalization).normalize_states(np.concatenate([all_missing, logged]))
    with torch.random.fork_rng([]):
        module = check_trainable(factory, states, batch_size)
    advice = (
        "Use operations that torch.onnx.export supports, with no branch on a tensor's values, and "
        "with `x.shape[0]` rather than `len(x)` for the batch size."
    )
    batches = [states, states[:1]]
    try:
        graph = _export(module, {"state": torch.zeros(3, states.shape[1])}, ["features"])
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # it would print what it raises
        session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        outputs = [session.run(None, {"state": batch.numpy()})[0] for batch in batches]
    except Exception as error:  # the exporter's and ONNX Runtime's errors share no other base
        cause = " ".join(str(error.__cause__ or error).strip().splitlines()[:1])[:300]
        raise InputError(f"The encoder cannot be exported to ONNX ({cause}). {advice}") from error
    with torch.no_grad():
        for batch, output in zip(batches, outputs, strict=True):
            if not is_close(torch.from_numpy(output), module(batch.clone())):
                raise InputError(f"The encoder gives other outputs in ONNX than in torch. {advice}")


def _all_missing(schema: Schema) -> Floats:
    """One observation with no feature and no earlier step."""
    state = np.full(len(schema.state_features), np.nan)
    return np.concatenate([state, np.tile(padding(schema), schema.history_steps)])[None]


def _export(module: nn.Module, arguments: dict[str, Tensor], output_names: list[str]) -> bytes:
    batch, candidates = torch.export.Dim("batch"), torch.export.Dim("candidates")
    with _quiet_exporter():
        program = torch.onnx.export(
            module,
            tuple(arguments.values()),
            input_names=list(arguments),
            output_names=output_names,
            dynamic_shapes=[{0: batch if name == "state" else candidates} for name in arguments],
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    # The exporter names values after operators, so any call of mean() clashes with that output.
    NameFixPass()(program.model)
    model = program.model_proto
    # The exporter's notes hold source paths, which would make equal weights give unequal bundles.
    graph: Any = model.graph
    for part in (model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("metadata_props")
    return bytes(model.SerializeToString())


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """It warns of packages that are not needed, and prints whole graphs when it fails."""
    loggers = [logging.getLogger(name) for name in _EXPORTER_LOGGERS]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)

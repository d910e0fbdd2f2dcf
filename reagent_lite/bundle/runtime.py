"""A bundle, loaded into ONNX Runtime and scored on arrays.

The graph's inputs are encoded raw features (see `data.values`); its outputs are float32, in the
user's units. B is the number of states, K of discrete actions, C of candidates in all the states.

| action | inputs | outputs |
| --- | --- | --- |
| discrete | `state` [B, F] float64 | `q_values` [B, K]; with a filter, `imitation` [B, K] |
| parametric | `state`; `candidates` [C, A] float64; `owner` [C] int64 | the same, each [C] |
| continuous | `state` | `mean` [B, A], before squashing |

A time or a list of ids takes several columns, which `data.derived` describes.
In a bundle with a history, `state` also holds the earlier steps, as `data.history` lays them out.
"""

from functools import cached_property
from pathlib import Path

import numpy as np
import onnxruntime

from reagent_lite.arrays import Floats
from reagent_lite.bundle.exploration import SquashedNormal, bcq_filter, probabilities
from reagent_lite.bundle.manifest import (
    GRAPH_FILE,
    ITEMS_FILE,
    find_bundle,
    model_version,
    read_checked,
    read_manifest,
)
from reagent_lite.data.actions import Continuous
from reagent_lite.data.choices import Choices
from reagent_lite.data.items import ItemTable
from reagent_lite.errors import InputError
from reagent_lite.output import PathLike


class Bundle:
    """An exported policy whose files have passed their checksums. Threads may share one."""

    def __init__(self, path: PathLike, *, threads: int = 1) -> None:
        self.folder: Path = find_bundle(path)
        self.manifest = manifest = read_manifest(self.folder)
        self.action_space = manifest.inputs.action_space
        graph = self.read(GRAPH_FILE)
        rules = manifest.inputs, manifest.exploration, manifest.filter_threshold
        if model_version(graph, *rules) != manifest.model_version:
            raise InputError(
                f"The manifest in {self.folder} was changed after export. "
                "Use `reagent-lite export` to change a policy's exploration."
            )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.inter_op_num_threads = 1
        try:
            self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no other base class
            raise InputError(f"Cannot load {self.folder / GRAPH_FILE}: {error}") from error
        self._output_names = [output.name for output in self._session.get_outputs()]

    @cached_property
    def items(self) -> ItemTable | None:
        """The item table, if the candidates are given by their ids."""
        return ItemTable.from_bytes(self.read(ITEMS_FILE)) if self.action_space.item_key else None

    def read(self, name: str) -> bytes:
        """One of the bundle's files, checked against the manifest."""
        return read_checked(self.folder, self.manifest, name)

    def outputs(self, states: Floats, choices: Choices | None) -> list[Floats]:
        """The graph's outputs: ragged like `choices`, or one row a state for continuous actions."""
        space = self.action_space
        outputs = self._session.run(self._output_names, space.network_inputs(states, choices))
        return [space.select_outputs(output, choices).astype(np.float64) for output in outputs]

    def score(self, states: Floats, choices: Choices) -> tuple[Floats, Floats]:
        """The Q-value and the served probability of each candidate, both ragged like `choices`."""
        outputs = self.outputs(states, choices)
        scores = q_values = outputs[0]
        threshold = self.manifest.filter_threshold
        if threshold is not None:
            scores = bcq_filter(q_values, outputs[1], choices.offsets, threshold)
        return q_values, probabilities(scores, choices.offsets, self.manifest.exploration)

    def distribution(self, states: Floats) -> SquashedNormal:
        """The served distribution of a continuous action in each state."""
        space = self.action_space
        assert isinstance(space, Continuous)
        return SquashedNormal(
            mean=self.outputs(states, None)[0],
            std=self.manifest.exploration.noise or 0.0,
            low=space.low,
            high=space.high,
        )

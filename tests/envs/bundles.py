"""Real bundles with hand-set linear graphs, so that what they decide is known."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from reagent_lite.bundle.exploration import Exploration
from reagent_lite.bundle.manifest import write_bundle
from reagent_lite.data.schema import Feature, Schema


def linear_bundle(folder, inputs, weights, bias=0.0, gamma=0.99, **exploration):
    """Scores are `state @ weights + bias`. A missing value counts as 0.

    A parametric one scores `sum((state @ weights + bias) * candidate)`.
    """
    node, double = helper.make_node, TensorProto.DOUBLE
    feeds = [helper.make_tensor_value_info("state", double, ["B", len(inputs.state_features)])]
    nodes = [
        node("IsNaN", ["state"], ["gaps"]),
        node("Where", ["gaps", "zero", "state"], ["filled"]),
        node("MatMul", ["filled", "weights"], ["product"]),
        node("Add", ["product", "bias"], ["scores"]),
    ]
    if inputs.action_kind == "parametric":
        feeds.append(helper.make_tensor_value_info("candidates", double, ["C", "A"]))
        feeds.append(helper.make_tensor_value_info("owner", TensorProto.INT64, ["C"]))
        nodes += [
            node("IsNaN", ["candidates"], ["off"]),
            node("Where", ["off", "zero", "candidates"], ["features"]),
            node("Gather", ["scores", "owner"], ["tastes"]),
            node("Einsum", ["tastes", "features"], ["paired"], equation="ca,ca->c"),
        ]
    output = "mean" if inputs.action_kind == "continuous" else "q_values"
    nodes.append(node("Cast", [nodes[-1].output[0]], [output], to=TensorProto.FLOAT))
    constants = {"zero": 0.0, "weights": weights, "bias": bias}
    graph = helper.make_graph(
        nodes,
        "linear",
        feeds,
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.array(each, float), name) for name, each in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    write_bundle(
        folder,
        model.SerializeToString(),
        inputs=inputs,
        exploration=Exploration(**exploration or {"epsilon": 0.0}),
        algorithm="linear",
        gamma=gamma,
    )
    return folder


def schema(state, kind="discrete", actions=(), action_features=()):
    def features(names):
        return [each if isinstance(each, Feature) else Feature(name=each) for each in names]

    return Schema(
        state_features=features(state),
        action_kind=kind,
        actions=list(actions),
        action_features=features(action_features),
    )


BALANCE = [[0, 0.1], [0, 0.5], [0, 10], [0, 2]]
"""Pushes CartPole's cart the way that the pole is falling, which keeps it up."""


def balancer(folder, **exploration):
    return linear_bundle(folder, schema("0123", actions="01"), BALANCE, **exploration)

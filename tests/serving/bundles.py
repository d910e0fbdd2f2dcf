"""Small hand-built bundles: linear in the encoded features, with a missing value counted as 0."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from reagent_lite.bundle.exploration import Exploration
from reagent_lite.bundle.manifest import write_bundle
from reagent_lite.data.schema import Feature, Schema

STATE = [
    Feature(name="age", low=0, high=100),
    Feature(name="member", low=0, high=1),
    Feature(name="plan", categories=["free", "pro"]),
]
ACTIONS = ["wait", "email", "push"]
ITEM = [Feature(name="price", low=0, high=10), Feature(name="colour", categories=["red", "blue"])]
CONTROLS = [Feature(name="bid", low=0, high=4), Feature(name="tilt", low=-1, high=1)]


def discrete_bundle(
    folder, *, state=STATE, actions=ACTIONS, weights=None, bias=None, gamma=0.9, **exploration
):
    """Q = state @ weights + bias. By default: wait 1, email age / 10, push 2 * the plan's code."""
    if weights is None and bias is None:
        weights, bias = [[0, 0.1, 0], [0, 0, 0], [0, 0, 2]], [1, 0, 0]
    weights = np.zeros((len(state), len(actions))) if weights is None else weights
    nodes, constants = _linear("state", weights, 0 if bias is None else bias, "q_values")
    graph = _graph(nodes, constants, [_matrix("state", state)], "q_values", ["B", len(actions)])
    inputs = Schema(state_features=state, action_kind="discrete", actions=actions)
    return _write(folder, graph, inputs, "dqn", gamma, exploration or {"epsilon": 0.3})


def parametric_bundle(
    folder,
    *,
    state=STATE,
    item=ITEM,
    state_weights=(0.1, 0, 0),
    item_weights=(-1, 3),
    gamma=0.9,
    **exploration,
):
    """Q = state @ state_weights + item @ item_weights: age / 10 - price + 3 * the colour's code."""
    first, first_constants = _linear("state", state_weights, 0, "of_state")
    second, second_constants = _linear("candidates", item_weights, 0, "of_item")
    nodes = [
        *first,
        *second,
        helper.make_node("Gather", ["of_state", "owner"], ["of_owner"]),
        helper.make_node("Add", ["of_owner", "of_item"], ["q_values"]),
    ]
    feeds = [
        _matrix("state", state),
        _matrix("candidates", item, "C"),
        helper.make_tensor_value_info("owner", TensorProto.INT64, ["C"]),
    ]
    graph = _graph(nodes, first_constants + second_constants, feeds, "q_values", ["C"])
    inputs = Schema(state_features=state, action_kind="parametric", action_features=item)
    return _write(folder, graph, inputs, "parametric_dqn", gamma, exploration or {"epsilon": 0.3})


def continuous_bundle(
    folder, *, state=STATE, controls=CONTROLS, weights=None, bias=0, gamma=0.9, noise=0.5
):
    """Before squashing, mean = state @ weights + bias. By default: bid age / 100, tilt -member."""
    weights = [[0.01, 0], [0, -1], [0, 0]] if weights is None else weights
    nodes, constants = _linear("state", weights, bias, "mean")
    graph = _graph(nodes, constants, [_matrix("state", state)], "mean", ["B", len(controls)])
    inputs = Schema(state_features=state, action_kind="continuous", action_features=controls)
    return _write(folder, graph, inputs, "sac", gamma, {"noise": noise})


def _linear(source, weights, bias, result):
    values = {"zero": 0, "low": -1e6, "high": 1e6, "weights": weights, "bias": bias}
    constants = [
        numpy_helper.from_array(np.array(value, np.float64), f"{source}.{name}")
        for name, value in values.items()
    ]

    def node(operator, inputs, output):
        names = [f"{source}.{name}" if name else source for name in inputs]
        return helper.make_node(operator, names, [f"{source}.{output}"])

    nodes = [
        node("IsNaN", [""], "missing"),
        node("Where", ["missing", "zero", ""], "filled"),
        node("Clip", ["filled", "low", "high"], "clipped"),
        node("MatMul", ["clipped", "weights"], "product"),
        node("Add", ["product", "bias"], "sum"),
        helper.make_node("Cast", [f"{source}.sum"], [result], to=TensorProto.FLOAT),
    ]
    return nodes, constants


def _matrix(name, features, rows="B"):
    return helper.make_tensor_value_info(name, TensorProto.DOUBLE, [rows, len(features)])


def _graph(nodes, constants, feeds, output, shape):
    result = helper.make_tensor_value_info(output, TensorProto.FLOAT, shape)
    graph = helper.make_graph(nodes, "policy", feeds, [result], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    return model.SerializeToString()


def _write(folder, graph, inputs, algorithm, gamma, exploration):
    rule = Exploration(**exploration)
    write_bundle(folder, graph, inputs=inputs, exploration=rule, algorithm=algorithm, gamma=gamma)
    return folder

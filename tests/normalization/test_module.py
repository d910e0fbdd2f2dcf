import numpy as np
import onnxruntime
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from reagent_lite.data.encode import encode_features
from reagent_lite.normalization import Normalization, Transform, fit_table
from reagent_lite.normalization.module import Normalizer
from reagent_lite.timeline import TableSchema
from tests.normalization.tables import apply, columns_of, every_shape, fit, structs

COLUMNS = columns_of(every_shape(2_000))
AWKWARD = st.sampled_from([np.nan, np.inf, -np.inf, 1e30, -1e30, 1.7e9, 1.7e18, 0.0, 1.0, 3.0])
ANY_NUMBER = AWKWARD | st.floats() | st.floats(-5, 5)


def export(transforms):
    module = Normalizer(transforms).eval()
    example = (torch.zeros(2, len(transforms), dtype=torch.float64),)
    program = torch.onnx.export(
        module, example, dynamo=True, dynamic_shapes=({0: "batch"},), verbose=False
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    nodes = [node.op_type for node in program.model_proto.graph.node]
    return module, lambda raw: session.run(None, {"raw": raw})[0], nodes


@pytest.fixture(scope="module")
def exported():
    return export(fit(COLUMNS).state)


@given(arrays(np.float64, st.tuples(st.integers(1, 9), st.just(len(COLUMNS))), elements=ANY_NUMBER))
def test_any_input_gives_the_same_bounded_output_in_torch_and_onnx(exported, raw):
    module, run, _ = exported
    output = module(torch.tensor(raw)).numpy()
    assert output.shape == (len(raw), module.width)
    assert output.dtype == np.float32
    assert (np.abs(output) <= 10).all()
    assert run(raw) == pytest.approx(output, abs=1e-5)


@given(
    st.lists(ANY_NUMBER, min_size=1, max_size=40),
    st.sampled_from([None, "binary", "enum", "continuous", "boxcox", "quantile"]),
)
def test_any_training_column_gives_a_usable_transform(values, kind):
    fitted = fit({"x": values}, overrides={"x": {"kind": kind}})
    stored = Normalization.model_validate_json(fitted.model_dump_json())
    output = apply(stored, {"x": [*values, np.nan, np.inf, -np.inf, 0.0, 1e300]})
    assert (np.abs(output) <= 10).all()


@pytest.mark.slow
def test_2000_features_need_no_more_nodes_than_one_of_each_kind(exported):
    wide = {f"{name}{copy}": each for name, each in COLUMNS.items() for copy in range(106)}
    normalization = fit(wide)
    module, run, nodes = export(normalization.state)
    assert len(wide) > 2000
    assert len(nodes) == len(exported[2]) < 32
    raw = encode_features(structs(wide), normalization.inputs.state_features)[:600]
    # 600 such rows go through torch in several pieces, and through the graph in one.
    np.testing.assert_allclose(run(raw), module(torch.tensor(raw)).numpy(), atol=1e-5)


def test_kinds_that_are_absent_cost_no_nodes():
    _, _, nodes = export(fit({"a": COLUMNS["bell"], "b": COLUMNS["tiny"]}).state)
    assert sorted(nodes) == ["Cast", "Clip", "Div", "IsNaN", "Sub", "Where"]


def test_a_state_with_nothing_to_use_still_exports_with_a_free_batch_size():
    _, run, _ = export(fit({"same": COLUMNS["same"]}).state)
    assert run(np.ones((5, 1))).tolist() == [[0.0]] * 5


def test_states_and_candidates_without_features_become_one_column_of_zeros():
    candidates = pa.array([[None, None]] * 4, pa.list_(pa.null()))
    table = pa.table({"state_features": pa.nulls(4), "possible_actions": candidates})
    normalization = fit_table(table, TableSchema(action_kind="parametric", state_features={}))
    assert normalization.state == normalization.action == []
    module, run, _ = export(normalization.state)
    assert module(torch.zeros(3, 0, dtype=torch.float64)).tolist() == [[0.0]] * 3
    assert run(np.zeros((5, 0))).tolist() == [[0.0]] * 5


def test_each_curve_gives_the_values_worked_by_hand_in_the_stored_order():
    def transform(kind, **fields):
        return Transform(name=kind, kind=kind, why="", **fields)

    module = Normalizer(
        [
            transform("quantile", low=0, high=110, knots=[0, 10, 110]),
            transform("category", values=[0, 1], flag_missing=True),
            transform("boxcox", low=1, shift=2, power=0.5, center=1, scale=2),
            transform("probability", low=0.01, high=0.99),
            transform("continuous", center=5, scale=2),
        ]
    )
    (output,) = module(torch.tensor([[60, 1, 17, 0.75, 4]], dtype=torch.float64))
    # Box-Cox of 1 + (17 - 1) / 2 = 9 is (3 - 1) / 0.5 = 4, which is standardized to 1.5.
    assert output.tolist() == pytest.approx([-0.5, np.log(3), 1.5, 1.5, 0, 1, 0])


def test_checkpoints_hold_nothing_of_it(exported):
    assert not exported[0].state_dict()

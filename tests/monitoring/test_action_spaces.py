"""Drift of actions that have features, from the sample of the logs to the report."""

import numpy as np
import pandas as pd
import pytest

import reagent_lite as rl
from reagent_lite.bundle.manifest import REFERENCE_FILE, write_bundle
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.data.dataset import Dataset
from reagent_lite.timeline import open_transitions
from reagent_lite.training.reference import reference_for, sample_logs
from tests.serving.bundles import continuous_bundle, parametric_bundle
from tests.serving.deployments import InProcess


def requests(rng, count, *, with_items, red=0.5):
    for _ in range(count):
        state = {"age": rng.uniform(0, 100), "member": rng.random() < 0.5, "plan": "free"}
        request = {"state_features": state}
        if with_items:
            colors = np.where(rng.random(3) < red, "red", "blue").tolist()
            request["possible_actions"] = [
                {"price": rng.uniform(0, 10), "colour": c} for c in colors
            ]
        yield request


@pytest.mark.parametrize(
    ("make", "names", "drifted"),
    [
        (parametric_bundle, {"action.price", "action.colour"}, "action.colour"),
        (continuous_bundle, {"action.bid", "action.tilt"}, None),
    ],
)
def test_actions_are_compared_with_the_bundles_own(tmp_path, make, names, drifted):
    rng, with_items = np.random.default_rng(0), make is parametric_bundle
    rows = list(requests(rng, 1000, with_items=with_items))
    for row in rows:
        row["action"] = row["possible_actions"][0] if with_items else {"bid": 1.0, "tilt": 0.5}
    bundle = Bundle(make(tmp_path / "plain"))
    with open_transitions(pd.DataFrame(rows).assign(reward=1.0), {"one_step": True}) as logs:
        sample = sample_logs(Dataset(logs), bundle.manifest.inputs)[REFERENCE_FILE]
    rules = {name: getattr(bundle.manifest, name) for name in ("inputs", "exploration", "gamma")}
    files = {REFERENCE_FILE: reference_for(sample, bundle)}
    graph = bundle.read("policy.onnx")
    write_bundle(tmp_path / "served", graph, algorithm="any", more_files=files, **rules)

    worker = InProcess(tmp_path / "served")
    worker.batch(requests(rng, 1000, with_items=with_items, red=0.8))
    report = rl.monitor(worker.logs, deployment=tmp_path / "served")
    assert {name for name, each in report.drift.items() if each.role == "action"} == names
    assert all(each.distance is not None for each in report.drift.values())
    assert (report.drifted or [None])[0] == drifted

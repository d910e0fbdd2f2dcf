"""Stored runs of the learners that came with version 2. See `tools/freeze_learners.py`."""

import json
import shutil
from pathlib import Path

import pytest

import reagent_lite as rl


@pytest.mark.slow
@pytest.mark.parametrize("run", ["factored", "iql", "budget", "ensemble", "ppo"])
def test_the_bundle_and_a_new_export_of_the_run_decide_as_they_did(run, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("learners") / "version-2.zip", tmp_path)
    then = json.loads((tmp_path / "decisions.json").read_bytes())
    rl.export(tmp_path / run, tmp_path / "again")
    for bundle in (run, "again"):
        answers = rl.Policy(tmp_path / bundle).act_batch(then["requests"])
        for answer, expected in zip(answers, then["answers"][run], strict=True):
            for key, values in expected.items():
                assert answer[key] == pytest.approx(values, abs=1e-3)
    assert (
        rl.read_report(tmp_path / run).model_version
        == rl.Policy(tmp_path / run).manifest.model_version
    )

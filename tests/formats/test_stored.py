"""What earlier releases wrote still opens. `tools/freeze_formats.py` makes the archives."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import reagent_lite as rl
from reagent_lite.normalization import Normalization
from tests.serving.services import started

ARCHIVES = sorted(Path(__file__).parent.glob("*.zip"))
RUNS = ("search", "rainbow", "parametric", "continuous")


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.stem)
def stored(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path / request.param.stem)
    return tmp_path / request.param.stem


def holds(whole, part):
    """Whether everything in `part` is in `whole`, to which later versions may add."""
    if isinstance(part, dict):
        return all(key == "format_version" or holds(whole[key], part[key]) for key in part)
    if isinstance(part, list):
        return all(holds(*pair) for pair in zip(whole, part, strict=True))
    return whole == part


def close(answer):
    """Sums in float32 differ in their last digits between processors."""
    if isinstance(answer, dict):
        return {key: close(value) for key, value in answer.items()}
    if isinstance(answer, list):
        return [close(value) for value in answer]
    return pytest.approx(answer, rel=1e-4, abs=1e-5) if isinstance(answer, float) else answer


def frozen_decisions(stored, run):
    file = Path(__file__).parent / f"{stored.name}-decisions.json"
    records = [record for record in json.loads(file.read_bytes()) if record["run"] == run]
    assert records
    return records


def test_there_is_an_archive():
    assert ARCHIVES


@pytest.mark.parametrize("run", RUNS)
def test_a_bundle_gives_the_same_answers_and_seeded_draws(stored, run):
    policy = rl.Policy(stored / run, seed=0)
    for record in frozen_decisions(stored, run):
        answer = policy.act(**record["request"])
        assert {key: answer[key] for key in record["answer"]} == close(record["answer"])


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
def test_a_bundle_and_its_checkpoint_decide_as_they_did(stored, run):
    then = json.loads((stored / "decisions.json").read_bytes())
    rl.export(stored / run, stored / "again")
    field = "action" if run == "continuous" else "q_values"
    for bundle in (run, "again"):
        now = rl.Policy(stored / bundle, seed=0).act(**then["requests"][run])
        assert now[field] == pytest.approx(then["answers"][run][field], rel=1e-4, abs=1e-5)
    policy = rl.Policy(stored / "again", seed=0)
    for record in frozen_decisions(stored, run):
        answer = policy.act(**record["request"])
        del record["answer"]["model_version"]  # a hash of the graph, which exporters lay out anew
        assert {key: answer[key] for key in record["answer"]} == close(record["answer"])


def test_a_checkpoint_with_zeroed_bytes_is_not_exported(stored):
    (file,) = (stored / "rainbow" / "checkpoints").glob("rainbow-*.safetensors")
    content = file.read_bytes()
    half = len(content) // 2
    file.write_bytes(content[:half] + bytes(len(content) - half))
    with pytest.raises(rl.InputError, match=f"{file.name} is damaged"):
        rl.export(stored / "rainbow", stored / "again")


@pytest.mark.parametrize("run", RUNS)
def test_a_report_and_the_settings_open_whole(stored, run):
    written = json.loads((stored / run / "report.json").read_bytes())
    assert holds(rl.read_report(stored / run).model_dump(mode="json"), written)
    assert rl.load_settings(stored / run / "config.yaml").network.hidden == [4]


def test_a_normalization_opens_whole(stored):
    written = json.loads((stored / "normalization.json").read_bytes())
    assert holds(Normalization.model_validate(written).model_dump(mode="json"), written)


@pytest.mark.slow
def test_a_search_goes_on_from_its_transitions(stored):
    report = rl.tune(stored / "transitions", stored / "search", 2)
    assert len(pd.read_csv(stored / "search" / "trials.csv")) == 2
    assert report.episodes > 0


def test_a_bundle_still_knows_the_episodes_that_it_learned_from(stored):
    then = rl.read_report(stored / "search")
    now = rl.evaluate(stored / "transitions", stored / "check", policy=stored / "search")
    assert now.episodes == then.episodes
    assert now.logged.value == pytest.approx(then.logged.value, rel=0.05)


def test_a_decision_log_is_added_to_and_read(stored):
    request = json.loads((stored / "decisions.json").read_bytes())["requests"]["search"]
    with started(stored / "search", "--log-dir", stored / "served") as service:
        service.feedback(service.act(**request, mdp_id="a", sequence_number=3), reward=3)
    rl.build_timeline(stored / "served", stored / "loop")
    assert pd.read_parquet(stored / "loop")["reward"].tolist() == [0, 1, 2, 3]


only_version_2 = pytest.mark.parametrize(
    "stored", [Path(__file__).with_name("version-2.zip")], indirect=True, ids=["version-2"]
)


@only_version_2
def test_weighted_transitions_without_features_keep_their_values(stored):
    """Of 200 decisions for each action, 20 of `a` and 80 of `b` got a click."""
    report = rl.evaluate(stored / "weighted", policy=lambda states: ["b"] * len(states))
    assert report.logged.value == pytest.approx(0.25)
    assert report.estimates["ips"].value == pytest.approx(0.4)


@only_version_2
def test_a_comparison_opens_whole(stored):
    written = json.loads((stored / "compared" / "report.json").read_bytes())
    assert holds(rl.read_report(stored / "compared").model_dump(mode="json"), written)
    assert written["candidates"].keys() == {"a", "b"}


@only_version_2
def test_a_run_with_an_encoder_is_exported_without_its_code(stored):
    rl.export(stored / "encoder", stored / "again")
    policy = rl.Policy(stored / "again", seed=0)
    for record in frozen_decisions(stored, "encoder"):
        answer = policy.act(**record["request"])
        assert {key: answer[key] for key in record["answer"]} == close(record["answer"])

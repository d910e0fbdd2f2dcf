"""`monitor` on log folders: what it reads, what it reports, and what `--apply` does."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from typer.testing import CliRunner

import reagent_lite as rl
from reagent_lite.cli.app import app
from reagent_lite.monitoring import ramp
from reagent_lite.monitoring.experiment import open_experiment
from reagent_lite.serving.deployment import read_deployment
from tests.monitoring.logs import Log
from tests.serving.bundles import discrete_bundle
from tests.serving.deployments import InProcess, deploy
from tests.serving.services import REQUEST

FILE = """\
experiment: spring  # salts the assignment
arms:
  control: {bundle: old}
  candidate: {bundle: new, share: 0.2}  # the canary
ramp: [0.2, 0.5, 1.0]
"""


@pytest.fixture
def file(tmp_path):
    for name, epsilon in (("old", 0.3), ("new", 0.2), ("newer", 0.1)):
        discrete_bundle(tmp_path / name, epsilon=epsilon)
    (tmp_path / "deployment.yaml").write_text(FILE)
    return tmp_path / "deployment.yaml"


def trade(log, units, lift, cost=0.0):
    rng = np.random.default_rng(len(log.decisions))
    log.follow()
    for unit in units:
        treated = log.decide(unit)
        log.pay(rng.normal(1 + lift * treated), metrics={"cost": rng.normal(cost * treated, 0.2)})
    return log.write()


def codes(report):
    return [reason.code for reason in report.reasons]


def test_a_ramp_moves_one_step_for_each_share_that_has_earned_it(file, tmp_path):
    log = Log(file)
    trade(log, range(600), lift=1)
    arguments = ["monitor", log.folder, "--deployment", file, "--output", tmp_path / "live"]
    command = [*map(str, arguments), "--gate", "--apply"]
    first = CliRunner().invoke(app, command)
    assert first.exit_code == 0 and "verdict: ship" in first.output
    assert file.read_text() == FILE.replace("share: 0.2", "share: 0.5")
    stored = json.loads((tmp_path / "live" / "report.json").read_text())
    assert (stored["evidence"], stored["next_step"]["code"]) == ("live", "deploy")
    assert stored["lift"]["low"] < 1 < stored["lift"]["high"]
    assert sum(arm["units"] for arm in stored["arms"].values()) == 600

    assert CliRunner().invoke(app, command).exit_code == 3
    again = rl.read_report(tmp_path / "live")
    assert isinstance(again, rl.Report) and codes(again)[0] == "new_share"
    assert read_deployment(file).candidate_share == 0.5

    report = rl.monitor(trade(log, range(600), lift=1), deployment=file, apply=True)
    assert [(each.old_share, each.new_share) for each in report.changes] == [(0.2, 0.5), (0.5, 1)]
    assert report.changes[0].lift.value == stored["lift"]["value"]
    assert report.moved_units == report.stages[1].candidate_units > 150
    assert "Changes made by --apply" in report._repr_html_()

    done = rl.monitor(trade(log, range(100), lift=5), deployment=file, apply=True)
    assert (done.verdict, done.applied, done.lift) == ("ship", None, report.lift)


@pytest.mark.parametrize(
    ("lift", "cost", "gate", "verdict", "code"),
    [
        (-1, 0, {}, "reject", "lift_below_zero"),
        (1, 0.5, {"ceilings": {"cost": 0.1}}, "reject", "ceiling"),
        (1, -0.5, {"guardrails": {"cost": 0.1}}, "reject", "guardrail"),
        (1, 0.1, {"ceilings": {"cost": 0.1}}, "hold", "ceiling"),
        (1, 0, {"ceilings": {"costs": 0.1}}, "hold", "unknown_metric"),
        (1, -0.5, {"ceilings": {"cost": 0.1}}, "ship", "lift_above_minimum"),
    ],
)
def test_harm_rolls_back_and_doubt_changes_nothing(file, lift, cost, gate, verdict, code):
    logs = trade(Log(file), range(500), lift, cost)
    report = rl.monitor(logs, deployment=file, apply=True, settings={"gate": gate})
    assert (report.verdict, codes(report)[0]) == (verdict, code)
    assert read_deployment(file).candidate_share == {"reject": 0, "hold": 0.2, "ship": 0.5}[verdict]
    assert report.metrics["cost"].lift.low < cost < report.metrics["cost"].lift.high


@pytest.mark.parametrize(
    ("limits", "verdict", "code"),
    [
        ({"cost": 1.0}, "ship", "lift_above_minimum"),
        ({"cost": 0.46}, "hold", "constraint"),
        ({"cost": 0.1}, "reject", "constraint"),
        ({"costs": 1.0}, "hold", "unknown_metric"),
    ],
)
def test_the_candidate_must_keep_its_limit_per_decision(file, limits, verdict, code):
    logs = trade(Log(file), range(500), lift=1, cost=0.5)
    report = rl.monitor(logs, deployment=file, settings={"constraints": limits})
    assert (report.verdict, codes(report)[0]) == (verdict, code)
    if cost := report.constraints.get("cost"):
        assert cost.policy.low < 0.5 < cost.policy.high
        assert cost.baseline.low < 0 < cost.baseline.high
        assert "Budgets" in report._repr_html_()


def test_apply_acts_once_and_only_on_the_test_that_it_judged(file):
    logs = trade(Log(file), range(500), lift=1)
    judged, report = open_experiment(file), rl.monitor(logs, deployment=file)

    def applied(verdict):
        copy = report.model_copy(update={"verdict": verdict}, deep=True)
        ramp.apply(judged, copy)
        return copy.applied is not None

    file.write_text(FILE.replace("bundle: new", "bundle: newer"))
    assert not applied("ship") and not applied("reject")
    file.write_text(FILE + "shadow: [newer]\n")
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(applied, ["ship"] * 4)) == 1
    assert (read_deployment(file).candidate_share, read_deployment(file).shadow) == (0.5, ["newer"])
    assert applied("reject") and len(ramp.read_changes(judged)) == 2
    assert not applied("ship")
    assert codes(rl.monitor(logs, deployment=file, apply=True))[0] == "stopped"


def test_other_experiments_and_earlier_candidates_are_left_out(file):
    log = Log(file)
    file.write_text(FILE.replace("spring", "winter"))
    trade(log, range(300), lift=9)
    file.write_text(FILE)
    trade(log, range(300, 600), lift=9)
    file.write_text(FILE.replace("bundle: new", "bundle: newer"))
    assert codes(rl.monitor(log.folder, deployment=file))[0] == "no_traffic"
    report = rl.monitor(trade(log, range(600, 1100), lift=-1), deployment=file)
    assert report.verdict == "reject" and report.lift.low < -1 < report.lift.high
    assert report.data.left_out["other_experiments"] == 300 and "reused_experiment" in codes(report)


def test_units_count_for_the_arm_that_they_got_once_the_candidate_had_a_share(file):
    log = Log(file)
    file.write_text(FILE.replace("share: 0.2", "share: 0"))
    trade(log, range(600), lift=0)
    file.write_text(FILE)
    trade(log, range(500), lift=1)
    log.feedback = log.feedback[:-10]
    report = rl.monitor(log.write(), deployment=file, settings={"feedback.window": "1s"})
    candidates = sum(row["arm"] == "candidate" for row in log.decisions)
    units = {name: arm.units + arm.young_units for name, arm in report.arms.items()}
    assert units == {"control": 500 - candidates, "candidate": candidates}
    assert sum(arm.decisions - arm.with_feedback for arm in report.arms.values()) == 10


def test_settings_that_name_the_columns_of_other_logs_do_no_harm(file, caplog):
    settings = {"columns": {"mdp_id": "user", "reward": "clicked"}, "feedback.window": "1m"}
    report = rl.monitor(trade(Log(file), range(400), lift=1), deployment=file, settings=settings)
    assert report.lift.low < 1 < report.lift.high and "`columns` are not used" in caplog.text


def test_decisions_that_the_timeline_leaves_out_are_remarked_on(file):
    log = Log(file)
    for visit in range(90):
        log.decide(visit % 30, mdp_id=str(visit % 30), terminal=False)
        log.pay(1, terminal=True)
    reasons = {r.code: r.text for r in rl.monitor(log.write(), deployment=file).reasons}
    assert reasons["decisions_after_the_end"].startswith("60 of")


def test_units_that_are_missing_from_an_arm_block_the_verdict(file):
    log = Log(file)
    trade(log, range(1500), lift=1)
    log.decisions = [r for i, r in enumerate(log.decisions) if r["arm"] == "control" or i % 2]
    report = rl.monitor(log.write(), deployment=file, apply=True)
    assert (report.verdict, report.next_step.code) == ("hold", "fix_logs")
    assert codes(report)[0] == "sample_ratio_mismatch" and file.read_text() == FILE


def test_fallbacks_count_for_the_arm_that_was_assigned(file):
    log, rng = Log(file), np.random.default_rng(0)
    for unit in range(800):
        treated = log.decide(unit)
        if failed := treated and unit % 2:
            log.decisions[-1] |= {"fallback": "model_error", "model_version": "caller"}
        log.pay(rng.normal(-7 if failed else treated))
    report = rl.monitor(log.write(), deployment=file)
    assert report.verdict == "reject" and report.lift.low < -3 < report.lift.high
    assert "fallbacks" in codes(report) and report.arms["candidate"].fallbacks > 50


@pytest.mark.parametrize("window", [None, "10h", "30d"])
def test_feedback_that_is_faster_in_one_arm_is_waited_for(file, window):
    """Both arms earn 1 a unit. The control's comes after eight hours, of the log's twenty."""
    log, rng = Log(file), np.random.default_rng(0)
    for unit in range(1200):
        treated = log.decide(unit)
        log.pay(rng.normal(1, 0.3), after=1 if treated else 8 * 3600)
    report = rl.monitor(log.write(), deployment=file, settings={"feedback.window": window})
    assert report.verdict == "hold" and report.arms["control"].young_units > 300
    if window == "30d":
        assert codes(report)[0] == "late_feedback" and report.lift is None
    else:
        assert report.lift.low < 0 < report.lift.high < 0.2


def test_a_young_test_waits_as_long_as_earlier_feedback_took(file):
    log = Log(file)
    file.write_text(FILE.replace("spring", "winter"))
    for units in (range(2000), range(2000, 2400)):
        log.follow()
        for unit in units:
            treated = log.decide(unit)
            if unit % 3 == 0:
                log.pay(1, after=1 if treated else 8 * 3600)
        file.write_text(FILE)
    assert codes(rl.monitor(log.write(), deployment=file))[0] == "late_feedback"


@pytest.mark.parametrize("served", ["caller", "old"])
def test_without_a_candidate_or_a_reference_it_says_so(file, tmp_path, served):
    path = tmp_path / "old"
    if served == "caller":
        path = deploy(tmp_path, {"caller": True})
    worker = InProcess(path)
    worker.batch([REQUEST | {"default_action": "wait"}] * 40)
    report = rl.monitor(worker.logs, tmp_path / "live", deployment=path)
    assert codes(report) == ["no_candidate", "drift_not_measured"]
    assert (report.lift, report.drift, report.arms["control"].units) == (None, {}, 40)
    assert rl.read_report(tmp_path / "live") == report


def test_bad_arguments_are_refused_before_anything_changes(file, tmp_path):
    logs = trade(Log(file), range(100), lift=-9)
    rl.monitor(logs, tmp_path / "live", deployment=file)
    inside = tmp_path / "live" / "deployment.yaml"
    for arguments, message in [
        ({"deployment": tmp_path / "old"}, "is a bundle"),
        ({"deployment": file, "predicted": tmp_path / "live"}, "not an evaluation"),
        ({"deployment": inside, "output": inside.parent}, "would replace"),
    ]:
        with pytest.raises(rl.InputError, match=message):
            rl.monitor(logs, apply=True, **arguments)
    assert file.read_text() == FILE

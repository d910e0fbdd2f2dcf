import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import reagent_lite as rl
from benchmarks.cpe_problems import with_column
from reagent_lite.cpe.next_step import STEPS
from reagent_lite.cpe.terminal import print_report
from reagent_lite.locks import in_use
from reagent_lite.serving.deployment import bundle_path, read_deployment, write_deployment
from tests.cpe.cases import BEHAVIOR, BETTER, WORSE, bundle_at, logs_for, report_on
from tests.cpe.test_marginal import always_pushes, hidden_stock
from tests.cpe.traps import bandit_logs

ONE_STEP = {"one_step": True}


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """A folder with two bundles, and the report that ships one against the other."""
    folder = tmp_path_factory.mktemp("project")
    logs = bandit_logs(3000, lift=0.5, actions="01")
    new, old = bundle_at(folder / "new", "01", 0.1), bundle_at(folder / "old", "01", 1.0)
    report = rl.evaluate(logs.assign(state_features=[{"state": 5}] * 3000), folder / "check",
                         policy=new, baseline=old, settings=ONE_STEP)  # fmt: skip
    assert report.verdict == "ship"
    return folder, report


def test_every_code_that_can_force_hold_has_a_step():
    source = "".join(file.read_text() for file in Path(rl.__file__).parent.glob("cpe/**/*.py"))
    codes = set(re.findall(r'blocking\((?:\s*#.*)?\s*"(\w+)"', source))
    codes |= set(re.findall(r'code="(\w+)",[^()]*blocks=True', source))
    assert len(codes) > 20 and not codes - set(STEPS)


@pytest.mark.parametrize(
    ("target", "settings", "step"),
    [
        (BETTER, {}, "deploy"),
        (WORSE, {}, "discard"),
        (BEHAVIOR, {}, "discard"),
        (BETTER, {"gate.min_lift": 100}, "discard"),
        (BETTER, {"gate.min_units": 5000}, "gather_more"),
        (BETTER, {"gate.min_effective_sample_size": 1e6}, "canary"),
        (
            WORSE,
            {"gate.min_effective_sample_size": 1990, "gate.min_effective_share": 0},
            "explore_more",
        ),
    ],
)
def test_the_step_follows_from_the_reasons(target, settings, step):
    assert report_on(logs_for(target), settings).next_step.code == step


def test_hidden_state_gets_a_number_of_history_steps_that_reaches_it():
    logs, _, _ = always_pushes(hidden_stock(4, cost=1.0))
    step = report_on(logs, {"cpe.max_history_steps": 0}).next_step
    assert (step.code, step.reason) == ("add_history", "hidden_state")
    assert 3 <= step.history_steps <= 32 and f"history.steps={step.history_steps}," in step.text
    rl.load_settings({"history.steps": step.history_steps})


def with_exact_lift(rows, lift):
    """Logs in which the difference of the two actions' mean rewards is exactly twice the lift."""
    logs = bandit_logs(rows, lift=0).assign(state_features=[{"kind": 0}] * rows)
    logs["reward"] -= logs.groupby("action")["reward"].transform("mean")
    return logs.assign(reward=logs["reward"] + 2 * lift * (logs["action"] == "b"))


@pytest.mark.parametrize(
    ("rows", "lift", "min_lift", "verdict", "step"),
    [
        (2500, 0.025, 0, "hold", "canary"),  # the standard error is 0.02
        (2500, 0.003, 0, "hold", "gather_more"),  # a live test would need ten million units
        (2500, -0.08, -0.1, "hold", "canary"),  # worse, but perhaps within the accepted loss
        (2500, -0.2, -0.1, "reject", "discard"),
        (60, -0.1, 0, "hold", "gather_more"),  # a coin cannot explore any more than it does
    ],
)
def test_the_step_fits_the_size_of_the_lift_and_of_the_logs(rows, lift, min_lift, verdict, step):
    settings = ONE_STEP | {"gate.min_lift": min_lift}
    report = rl.evaluate(with_exact_lift(rows, lift), target_column="target", settings=settings)
    assert (report.verdict, report.next_step.code) == (verdict, step)


def test_faulty_logs_get_no_canary_however_large_the_lift():
    logs = logs_for(BETTER)
    report = report_on(with_column(logs, "action_probability", np.full(len(logs), 0.25)))
    assert (report.next_step.code, report.next_step.canary) == ("fix_logs", None)


def test_a_promising_hold_gets_a_canary_with_its_length_in_units_and_days(capsys):
    logs = bandit_logs(2000, lift=0.5, days=20)
    settings = ONE_STEP | {"gate.min_effective_sample_size": 5000}
    report = rl.evaluate(logs, target_column="target", settings=settings)
    step, canary = report.next_step, report.next_step.canary
    assert (report.verdict, step.code, step.deployment) == ("hold", "canary", None)
    # The logged variance is 1 + 0.5 ** 2, so 2.5 * 2.8 ** 2 * 1.25 / (0.5 ** 2 * 0.1 * 0.9) is
    # 1,100 units at a tenth, and 2,100 at a twentieth. The logs have 100 a day.
    fixed_test = 2.8**2 * 1.25 / (report.lift.value**2 * canary.share * (1 - canary.share))
    assert canary.units == pytest.approx(2.5 * fixed_test, rel=0.12) and canary.units <= 2000
    assert canary.days == pytest.approx(canary.units / 100, abs=1.5)
    print_report(report)
    assert f"next step: canary\n{step.text}" in capsys.readouterr().out
    assert report._repr_html_().count("Next step: canary") == 2  # the summary and the page


def test_the_deployment_names_the_evaluated_bundles_wherever_the_project_moves(shipped, tmp_path):
    folder, report = shipped
    moved = shutil.copytree(folder, tmp_path / "moved")
    rl.read_report(moved / "check").save(moved / "deeper" / "copy")
    for file in (moved / "check" / "deployment.yaml", moved / "deeper/copy/deployment.yaml"):
        deployment = read_deployment(file)
        assert bundle_path(file, deployment.arms.candidate.bundle).resolve() == moved / "new"
        assert bundle_path(file, deployment.arms.control.bundle).resolve() == moved / "old"
        assert deployment.ramp[0] == deployment.candidate_share == report.next_step.canary.share
    assert rl.read_report(moved / "check") == report


def test_a_deployment_that_is_served_or_ramped_is_never_replaced(shipped, tmp_path):
    report, file = shipped[1], tmp_path / "out" / "deployment.yaml"
    report.save(file.parent)
    report.save(file.parent)
    with in_use(file.parent), pytest.raises(rl.InputError, match="is being served"):
        report.save(file.parent)
    write_deployment(file, read_deployment(file).with_share(0.5))
    with pytest.raises(rl.InputError, match="was ramped or edited"):
        rl.evaluate("no such logs", file.parent, target_column="target")
    assert read_deployment(file).candidate_share == 0.5


def test_a_report_with_no_live_test_removes_the_earlier_ones_file(shipped, tmp_path):
    shipped[1].save(tmp_path / "out")
    report_on(logs_for(WORSE)).save(tmp_path / "out")
    assert not (tmp_path / "out" / "deployment.yaml").exists()


def test_a_bundle_that_was_replaced_since_is_not_deployed(shipped, tmp_path):
    moved = shutil.copytree(shipped[0], tmp_path / "moved")
    report = rl.read_report(moved / "check")
    bundle_at(moved / "new", "01", 0.2)
    report.save(tmp_path / "out")
    assert not (tmp_path / "out" / "deployment.yaml").exists()


def test_a_report_from_before_next_step_opens_and_shows(shipped, tmp_path):
    stored = json.loads((shipped[0] / "check" / "report.json").read_text())
    del stored["next_step"]
    (tmp_path / "report.json").write_text(json.dumps(stored))
    assert "Next step" not in rl.read_report(tmp_path)._repr_html_()

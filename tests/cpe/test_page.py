import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from benchmarks.cpe_problems import with_column
from reagent_lite.cpe.report import Candidate, TrainingSummary, print_report, write_report
from reagent_lite.pages import format_together
from reagent_lite.pipeline.evaluate import evaluate
from tests.cpe.cases import BETTER, logs_for

ODD = "<script>alert(1)</script> $\\frac$ [bold]'\"{{ 1 }} 通知" + "x" * 80


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    logs = logs_for(BETTER, episodes=300).drop_columns("next_state_features")
    logs = logs.drop_columns("possible_next_actions")
    names = {"0": ODD, "1": "b", "2": "c"}
    logs = with_column(logs, "action", [names[a] for a in logs["action"].to_pylist()])
    for column, value in {
        "possible_actions": list(names.values()),
        "state_features": {ODD: 1.0},
        "model_version": ODD,
    }.items():
        logs = with_column(logs, column, [value] * len(logs))
    logs = with_column(logs, "metrics", [{ODD: -r} for r in logs["reward"].to_pylist()])
    settings = {"gate": {"guardrails": {ODD: 0}}}
    report = evaluate(
        logs, tmp_path_factory.mktemp("out"), target_column="target", settings=settings
    )
    training = TrainingSummary(
        algorithm="dqn",
        curves={"a $b": {"loss": [(1, 2.0), (2, 1.0)], "unused": []}},
        candidates=[Candidate(recipe="a", step=2, value=None, low=None, chosen=True)],
        notes=[ODD],
    )
    return report.model_copy(update={"training": training})


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_in_a_browser(report, tmp_path, width):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        assert not os.environ.get("CI"), "CI must have chromium"
        pytest.skip("chromium is not on PATH")
    write_report(tmp_path, report)
    address, events = (tmp_path / "report.html").as_uri(), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto(address)
        assert [each for each in events if not each.startswith("data:")] == [address]
        assert page.inner_text("h1").lower() == report.verdict
        assert page.locator("script").count() == 0
        assert page.inner_text("main").count(ODD) >= 5
        assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 3
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        browser.close()


def test_the_terminal_keeps_text_as_it_is(report, capsys):
    print_report(report)
    shown = capsys.readouterr().out
    assert "[bold]" in shown and "verdict: hold" in shown


def test_numbers_show_enough_digits_to_differ():
    assert format_together(663.71, 662.4, 665.1) == ["663.7", "662.4", "665.1"]
    assert format_together(0.0031894, 0.0011, 0.0083) == ["0.00319", "0.00110", "0.00830"]
    assert format_together(-1e-9, -1, 1) == ["0.00", "-1.00", "1.00"]
    assert format_together(3e40, 0, 5e40) == ["3e+40", "0", "5e+40"]

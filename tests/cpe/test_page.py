import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from benchmarks.cpe_problems import with_column
from reagent_lite.cpe.report import Candidate, Interval, TrainingSummary
from reagent_lite.cpe.terminal import print_report
from reagent_lite.pages import format_together
from reagent_lite.pipeline.evaluate import compare, evaluate
from tests.cpe.cases import BETTER, logs_for

ODD = "<script>alert(1)</script> $\\frac$ [bold]'\"{{ 1 }} 通知" + "x" * 80


@pytest.fixture(scope="module")
def logs():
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
    return with_column(logs, "metrics", [{ODD: -r} for r in logs["reward"].to_pylist()])


@pytest.fixture(scope="module")
def report(logs):
    settings = {"gate": {"guardrails": {ODD: 0}}}
    report = evaluate(logs, target_column="target", settings=settings)
    training = TrainingSummary(
        algorithm="dqn",
        curves={"a $b": {"loss": [(1, 2.0), (2, 1.0)], "unused": []}},
        candidates=[Candidate(recipe="a", step=2, value=None, low=None, chosen=True)],
        notes=[ODD],
    )
    return report.model_copy(update={"training": training})


@pytest.fixture(scope="module")
def comparison(logs):
    candidates = {ODD: lambda frame: ["b"] * len(frame)}
    return compare(logs, candidates, target_columns=["target"], baseline=lambda f: ["c"] * len(f))


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        assert not os.environ.get("CI"), "CI must have chromium"
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser
        browser.close()


def opened(browser, folder, width):
    """The page, which must load nothing, run nothing and fit the width."""
    address, events = (folder / "report.html").as_uri(), []
    page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto(address)
    assert [each for each in events if not each.startswith("data:")] == [address]
    assert page.locator("script").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


@pytest.mark.slow
def test_the_page_in_a_browser(report, browser, tmp_path):
    report.save(tmp_path)
    for width in (1280, 360):
        page = opened(browser, tmp_path, width)
        assert page.inner_text("h1").lower() == report.verdict
        assert page.inner_text("main").count(ODD) >= 5
        assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 3


@pytest.mark.slow
def test_a_quoted_command_is_set_as_code_and_its_text_stays_text(report, browser, tmp_path):
    step = report.next_step.model_copy(update={"text": "Run `reagent-lite serve <b>` on <i>."})
    report.model_copy(update={"next_step": step}).save(tmp_path)
    page = opened(browser, tmp_path, 1280)
    assert "Run reagent-lite serve <b> on <i>." in page.inner_text("main")
    assert "reagent-lite serve <b>" in page.locator("code").all_inner_texts()


@pytest.mark.slow
def test_segments_and_the_tree_in_a_browser(logs, browser, tmp_path):
    kinds = [{ODD: ODD if row % 2 else "plain"} for row in range(len(logs))]
    logs = with_column(logs, "state_features", kinds)
    evaluate(logs, tmp_path, policy=lambda frame: frame[ODD].replace("plain", "b"))
    for width in (1280, 360):
        page = opened(browser, tmp_path, width)
        segments = page.locator("section:has(h2:text('Lift by segment')) td.name").all_inner_texts()
        assert sorted(segments) == [f"{ODD} {ODD}", f"{ODD} plain"]
        assert page.inner_text(".tree").startswith(f"if {ODD} is ")
        assert sorted(page.locator(".tree strong").all_inner_texts()) == [ODD, "b"]


@pytest.mark.slow
def test_a_comparison_in_a_browser(comparison, browser, tmp_path):
    comparison.save(tmp_path)
    for width in (1280, 360):
        page = opened(browser, tmp_path, width)
        names = page.locator("section.verdict td.name").all_inner_texts()
        assert names == list(comparison.candidates) and ODD in names
        assert "97.5% interval" in page.inner_text("main")
        assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 5


@pytest.mark.slow
def test_reports_show_in_a_notebook_and_leave_its_style_alone(report, comparison, browser):
    page = browser.new_page(offline=True)
    styles = """['body', 'h1', 'td'].map(tag => {
        const style = getComputedStyle(document.querySelector(tag));
        return [style.font, style.color, style.background, style.margin, style.textAlign];
    })"""
    notebook = "<h1>Notes</h1><table><td>cell</td></table>"
    page.set_content(notebook)
    before = page.evaluate(styles)
    page.set_content(notebook + report._repr_html_() + comparison._repr_html_())
    assert page.evaluate(styles) == before
    assert page.locator("style, script").count() == 0 and ODD in page.inner_text("body")
    assert page.frames[1].inner_text("h1").lower() == report.verdict


def test_the_text_form_is_one_line(report):
    fixed = report.model_copy(update={"lift": Interval(value=0.5, low=0.25, high=0.75)})
    assert (
        repr(fixed) == str(fixed) == "<Report on 300 episodes: hold, lift 0.500 (0.250 to 0.750)>"
    )


def test_the_terminal_keeps_text_as_it_is(report, capsys):
    print_report(report)
    shown = capsys.readouterr().out
    assert "[bold]" in shown and "verdict: hold" in shown


def test_numbers_show_enough_digits_to_differ():
    assert format_together(663.71, 662.4, 665.1) == ["663.7", "662.4", "665.1"]
    assert format_together(0.0031894, 0.0011, 0.0083) == ["0.00319", "0.00110", "0.00830"]
    assert format_together(2.5, -1e100, 1e100) == ["2.5", "-inf", "inf"]
    assert format_together(-1e-9, -1, 1) == ["0.00", "-1.00", "1.00"]
    assert format_together(3e40, 0, 5e40) == ["3e+40", "0", "5e+40"]

import json
import os
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import sync_playwright

from benchmarks.inspect_problems import PROBLEMS, Logging, make_logs
from reagent_lite.errors import InputError
from reagent_lite.inspection.findings import Inspection
from reagent_lite.pipeline.inspect import inspect
from tests.inspection.test_verdicts import changed

ODD_NAME = "<script>document.title='x'</script> $\\frac$ [bold]"


@pytest.fixture(scope="module")
def logs():
    plain = make_logs(PROBLEMS["contextual"], Logging(), 2_000, seed=0)
    return changed(plain, {ODD_NAME: plain["reward"].to_numpy(), "same": np.ones(2_000)})


@pytest.fixture(scope="module")
def run(cli, logs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inspect")
    pq.write_table(logs, folder / "logs.parquet")
    return cli("inspect", folder / "logs.parquet", "--output", folder / "out"), folder / "out"


@pytest.fixture
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        assert not os.environ.get("CI"), "CI must have chromium"
        pytest.skip("chromium is not on PATH")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium) as app,
    ):
        yield app


@pytest.mark.slow
def test_the_command_prints_the_verdict_and_writes_both_files(run, logs):
    done, output = run
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("Verdict: bandit\n")
    assert "[bold]" in done.stdout
    assert {file.name for file in output.iterdir()} == {"inspect.json", "inspect.html"}
    stored = json.loads((output / "inspect.json").read_text())
    assert (stored["format_version"], stored["verdict"]) == (1, "bandit")
    assert {"reward_effect", "leak"} <= {reason["code"] for reason in stored["reasons"]}
    assert set(stored["features"]) == set(logs["state_features"].type.names)
    assert stored["features"]["same"]["importance"] == 0
    assert stored["features"]["same"]["action_sensitivity"] == 0


@pytest.mark.slow
def test_the_page_draws_its_plots_on_a_phone_and_keeps_names_as_text(run, browser):
    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.goto((run[1] / "inspect.html").as_uri())
    assert page.title() == "Inspection: bandit"
    assert ODD_NAME in page.inner_text("main")
    assert page.evaluate("[...document.images].map(each => each.naturalWidth > 0)") == [True] * 4
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.slow
def test_a_notebook_shows_the_page_and_keeps_its_own_style(run, browser):
    inspection = Inspection.model_validate_json((run[1] / "inspect.json").read_text())
    page = browser.new_page()
    page.set_content(f"<title>notebook</title><h1 id=mine>Mine</h1>{inspection._repr_html_()}")
    assert page.frame_locator("iframe").locator("h1").inner_text() == "Bandit"
    assert page.evaluate("getComputedStyle(mine).color") == "rgb(0, 0, 0)"
    assert page.title() == "notebook"


def test_without_an_output_it_writes_and_prints_nothing(logs, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert inspect(logs.slice(0, 100)).rows == 100
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


def test_ctrl_c_within_a_fit_stops_it_and_leaves_nothing(logs, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("sklearn.neural_network.MLPRegressor._backprop", interrupt)
    for table in (logs, logs.drop_columns("action_probability")):
        with pytest.raises(KeyboardInterrupt):
            inspect(table.slice(0, 100), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_it_replaces_its_own_output_and_no_other(logs, tmp_path):
    (tmp_path / "inspect.json").write_text('{"format": "reagent-lite inspection"}')
    inspection = inspect(logs.slice(0, 100), tmp_path)
    assert Inspection.model_validate_json((tmp_path / "inspect.json").read_text()) == inspection
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="did not write"):
        inspect(logs, tmp_path)


def test_bad_input_leaves_nothing(logs, tmp_path):
    with pytest.raises(InputError, match="have 50 decisions"):
        inspect(logs.slice(0, 50), tmp_path / "out")
    with pytest.raises(InputError, match="'z', which is not a state feature"):
        inspect(logs, tmp_path / "out", trust=["z"])
    assert not list(tmp_path.iterdir())

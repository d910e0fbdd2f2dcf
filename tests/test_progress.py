import io
import sys
import time
from contextlib import redirect_stderr

import pytest

from reagent_lite import console


@pytest.fixture
def shown(monkeypatch):
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", 0.01)
    console.show_progress()
    yield
    console.show_progress(False)


def test_a_pipe_gets_the_bars_while_they_run_and_only_the_outer_one_at_the_end(shown):
    with redirect_stderr(io.StringIO()) as pipe:
        with console.stage("Outer"), console.stage("Inner", 4) as advance:
            advance(3)
            with redirect_stderr(io.StringIO()):  # as the ONNX exporter is run
                deadline = time.monotonic() + 30
                while "3/4" not in pipe.getvalue() and time.monotonic() < deadline:
                    time.sleep(0.01)
        lines = pipe.getvalue().splitlines()
    assert any(line.startswith("Inner") and "3/4" in line for line in lines)
    assert lines[-1].startswith("Outer") and "4/4" not in pipe.getvalue()
    assert console.messages.file is sys.stderr


def test_a_stage_that_fails_leaves_no_line(shown, capsys, monkeypatch):
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_LINES", 60)
    with pytest.raises(ValueError, match="bad"), console.stage("Outer"), console.stage("Inner"):
        raise ValueError("bad")
    assert capsys.readouterr().err == ""


def test_the_library_shows_no_bar_unless_asked(capsys):
    with console.stage("Outer", 2) as advance:
        advance()
    assert capsys.readouterr().err == ""

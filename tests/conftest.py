import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import settings

import reagent_lite  # noqa: F401  (it turns off telemetry, before a test imports ONNX Runtime)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Give a file's tests to one worker, for their fixtures, and all of Spark's, for their JVM.

    The groups with the most slow tests go first, so that the workers finish together.
    """
    groups = {item: "spark" if "pyspark" in item.fixturenames else str(item.path) for item in items}
    slow = Counter(groups[item] for item in items if item.get_closest_marker("slow"))
    for item, group in groups.items():
        item.add_marker(pytest.mark.xdist_group("/".join(Path(group).parts[-2:])))
    items.sort(key=lambda item: (groups[item] != "spark", -slow[groups[item]], groups[item]))


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real logs beside the checkout. Tests that use it skip without it."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the sample logs in ../shared/data are absent")
    return folder


@pytest.fixture(scope="session")
def cli():
    """Runs the real command in a process of its own."""

    def run(*arguments, **options):
        command = [sys.executable, "-m", "reagent_lite", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=False, **options)

    return run

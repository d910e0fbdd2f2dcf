import pytest

import reagent_lite as rl
from tests.features.logs import ONE_STEP, QUICK, logs


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A run on a time, a wide category, a list of ids and a vector, and its report."""
    folder = tmp_path_factory.mktemp("features") / "run"
    settings = ONE_STEP | QUICK | {"cpe.segments": ["signup"]}
    return folder, rl.train_offline(logs(12_000), folder, settings=settings)

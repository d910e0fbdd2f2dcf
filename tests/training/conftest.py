import pytest

from tests.training.problems import LOGGER, MDP, dose_logs, prepare


@pytest.fixture(scope="session")
def datasets(tmp_path_factory):
    logs = {
        "discrete": MDP.logs(LOGGER, rows=6000),
        "parametric": MDP.logs(LOGGER, rows=6000, parametric=True),
        "continuous": dose_logs(),
    }
    return {kind: prepare(each, tmp_path_factory.mktemp(kind)) for kind, each in logs.items()}

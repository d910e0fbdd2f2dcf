import pytest

from tests.training.problems import (
    BEHAVIOR,
    LEDGE,
    LEDGE_BEHAVIOR,
    MDP,
    dose_logs,
    investment_logs,
    prepare,
)


@pytest.fixture(scope="session")
def datasets(tmp_path_factory):
    """By the kind of action: problems with noise and masks."""
    logs = {
        "discrete": MDP.logs(BEHAVIOR, rows=6000),
        "parametric": MDP.logs(BEHAVIOR, rows=6000, parametric=True),
        "continuous": dose_logs(),
    }
    return {kind: prepare(each, tmp_path_factory.mktemp(kind)) for kind, each in logs.items()}


@pytest.fixture(scope="session")
def delayed_rewards(tmp_path_factory):
    """By the kind of action: problems that only the right Bellman target solves."""
    logs = {
        "discrete": LEDGE.logs(LEDGE_BEHAVIOR, rows=4000),
        "parametric": LEDGE.logs(LEDGE_BEHAVIOR, rows=4000, parametric=True),
        "continuous": investment_logs(),
    }
    return {kind: prepare(each, tmp_path_factory.mktemp(kind)) for kind, each in logs.items()}

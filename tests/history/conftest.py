import pytest

import reagent_lite as rl
from tests.history.problems import KINDS, QUICK


@pytest.fixture(scope="session", params=KINDS)
def recall(request, tmp_path_factory):
    """The environment, a run that sees two earlier steps, and its report. One run has a GRU."""
    env, folder = f"Recall-{request.param}-v0", tmp_path_factory.mktemp("recall") / "run"
    history = {"steps": 2, "burn_in": 1 if request.param == "parametric" else None}
    settings = QUICK | {"history": history}
    return env, folder, rl.train_offline(rl.collect(env, 4000), folder, settings=settings)

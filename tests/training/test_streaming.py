import numpy as np
import pytest

from reagent_lite.data.dataset import Dataset
from reagent_lite.errors import InputError
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.loader import Loader
from reagent_lite.training.offline import train_main_rank
from tests.training.problems import BEHAVIOR, MDP, create_run, last_weights, prepare, trained

pytestmark = pytest.mark.slow
SETTINGS = {"training.n_step": 1, "training.batch_size": 1024, "training.steps": 160}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return prepare(MDP.logs(BEHAVIOR, rows=200_000), tmp_path_factory.mktemp("large"))


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    monkeypatch.setattr(Dataset, "spare_bytes", lambda *_: 12e6)


def test_each_pass_sees_every_row_once_and_a_resumed_stream_continues_the_same(large, tmp_path):
    unbroken = trained(tmp_path / "unbroken", large, SETTINGS)
    plan, rows = unbroken.plan, large.dataset.rows(large.parts.train)
    loader = Loader(large, plan, ProcessGroup())
    assert loader.steps_per_buffer(plan.recipes[0]) < 80
    sizes = [len(loader.load(plan.recipes[0], n)) for n in range(-(-rows // plan.buffer_rows))]
    assert sum(sizes) == rows
    assert max(sizes) < 0.7 * rows

    def fail_at_the_end(checkpoint):
        if checkpoint.step == 160:
            raise KeyboardInterrupt

    run = create_run(tmp_path / "broken", large, plan.settings, ProcessGroup())
    with pytest.raises(KeyboardInterrupt):
        train_main_rank(run, large, ProcessGroup(), fail_at_the_end)
    train_main_rank(run, large, ProcessGroup())
    assert np.array_equal(last_weights(run), last_weights(unbroken))


def test_prioritized_replay_is_refused_if_asked_for_and_else_dropped(large, tmp_path, caplog):
    with pytest.raises(InputError, match=r"training\.prioritized"):
        trained(tmp_path, large, {"training.prioritized": True})
    run = trained(tmp_path, large, {"algorithm": "rainbow", "training.steps": 1})
    assert not any(recipe.prioritized for recipe in run.plan.recipes)
    assert "Prioritized replay is off" in caplog.text

"""Functions and log columns that name the items of an item table."""

import numpy as np
import pandas as pd
import pytest

import reagent_lite as rl
from reagent_lite.cpe.policies import ColumnSource, FunctionSource
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.dataset import ARRAY_COLUMNS, Dataset
from reagent_lite.normalization import fit_normalization
from reagent_lite.timeline import open_transitions
from tests.features.test_items import ITEMS, logs, with_table


def best(states, possible_actions):
    """A later sku has a larger size."""
    pairs = zip(states["side"], possible_actions, strict=True)
    return [(max if side > 0 else min)(map(int, ids)) for side, ids in pairs]


def best_as_probabilities(states, possible_actions):
    return pd.get_dummies(pd.Series(best(states, possible_actions))).reindex(
        columns=[*ITEMS["sku"], 999], fill_value=False
    )


def distribution(source, frame, settings):
    with open_transitions(frame, settings) as transitions:
        dataset = Dataset(transitions)
        everything = np.ones(len(dataset), dtype=bool)
        source.check(dataset)
        table = dataset.read(everything, [*ARRAY_COLUMNS, *source.columns(dataset)])
        episodes = to_episodes(table, fit_normalization(dataset, everything).inputs)
        return source.distribution(table, episodes).tolist()


@pytest.fixture
def ragged():
    frame = logs(3).assign(action=100, action_probability=None)
    frame["possible_actions"] = [[100, 150, 120], [130, 100], [100]]
    frame["state_features"] = [{"side": 1}, {"side": -1}, {"side": 1}]
    return frame.assign(choice=[150, 100, 100], shares=['{"150": 1}', '{"100": 1}', "[1]"])


@pytest.mark.parametrize("policy", [best, best_as_probabilities, "choice", "shares"])
def test_each_form_of_answer_lands_on_the_item_that_it_names(policy, ragged, tmp_path):
    source = ColumnSource(policy) if isinstance(policy, str) else FunctionSource(policy)
    assert distribution(source, ragged, with_table(tmp_path)) == [0, 1, 0, 0, 1, 1]


def test_a_final_state_is_asked_with_its_own_candidates(ragged, tmp_path):
    frame = ragged.assign(mdp_id=["a", "b", "c"], sequence_number=0, terminal=[False, True, False])
    frame["next_state_features"] = [{"side": -1}, None, {"side": 1}]
    frame["possible_next_actions"] = [[159, 101], None, None]
    settings = with_table(tmp_path) | {"one_step": False}
    assert distribution(FunctionSource(best), frame, settings)[6:] == [0, 1, 1]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda states: [150] * len(states), r"not among the row's possible_actions \('130', '100"),
        (lambda states: pd.DataFrame({100: 0.5, 7: 0.5}, states.index), "not among the row's"),
        (lambda states: [None] * len(states), "gives NaN or no action"),
    ],
)
def test_an_item_that_is_no_candidate_is_refused(policy, message, ragged, tmp_path):
    with pytest.raises(rl.InputError, match=message):
        distribution(FunctionSource(policy), ragged, with_table(tmp_path))


@pytest.mark.slow
def test_a_rule_over_items_is_evaluated(tmp_path):
    report = rl.evaluate(logs(1500, seed=1), policy=best, settings=with_table(tmp_path))
    assert report.lift.low < 0.62 < report.lift.high  # the mean of the largest of 4 sizes

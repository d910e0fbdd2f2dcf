"""Fitted Q evaluation (FQE; Le, Voloshin and Yue 2019) by state aggregation.

State-action pairs are grouped into cells, and the policy's Bellman equation is solved on the logged
transitions between the cells.

    cross_fitting      the loop over folds and partitions: start here
    pairs              the state-action pairs' features, with any history and the step
    aggregation        the cells: a table of the pairs, or the leaves of `trees`
    learned_features   a small network's predictions, for the trees to split on
    history            summaries of earlier steps, for when the state is not Markov
    bellman            the Q-function on one partition
    predictions        the average over the partitions, as the estimators take it

The rest of CPE knows only `fit_value_models`, `SampleModels` for logs that exceed memory,
`choose_history` and the `ValueModel` protocol.
"""

from reagent_lite.cpe.fqe.cross_fitting import SampleModels, fit_value_models
from reagent_lite.cpe.fqe.history import History, choose_history
from reagent_lite.cpe.fqe.predictions import ValueModel

__all__ = ["History", "SampleModels", "ValueModel", "choose_history", "fit_value_models"]

"""Counterfactual, or off-policy, evaluation: what a policy would earn, from another's logs.

`loading` and then `assess` run these steps in order:

    policies/      a bundle, a function or a log column gives the target policy's probabilities
    problem        episodes and policies become arrays, alike for every kind of action
    behavior       the behavior policy's propensities, logged or estimated
    weights        importance weights
    fqe/           fitted Q evaluation gives the value model
    estimators     the table of estimators: pure functions of those arrays
    intervals      everything that sets the width of an interval
    outcomes       the headline estimator and the lift
    diagnostics    measurements of how well the logs support the estimates
    gate           the verdict and its reasons
    report         report.json, the page and the terminal

`from_arrays` runs the estimators on the user's own arrays, and `selection` chooses a checkpoint.
"""

"""Counterfactual, or off-policy, evaluation: what a policy would earn, from another's logs.

`loading` and then `assess` run these steps in order:

    policies/      a bundle, a function or a log column gives the target policy's probabilities
    problem        episodes and policies become arrays, alike for every kind of action
    behavior       the behavior policy's propensities, logged or estimated
    weights        importance weights
    marginal       marginal weights, for a policy that is too far for those
    fqe/           fitted Q evaluation gives the value model
    estimators     the table of estimators: pure functions of those arrays
    intervals      everything that sets the width of an interval
    outcomes       the headline estimator and the lift
    memory         how earlier actions move the residuals, which they do not in a Markov state
    markov         the Markov check, and the refit with history if it fails
    diagnostics    measurements of how well the logs support the estimates
    evidence       all of the above, as the checks take it
    overlap        the checks of whether the logs cover the policy
    gate           the verdict and its reasons
    report         report.json, the page and the terminal

`from_arrays` runs the estimators on the user's own arrays, and `selection` chooses a checkpoint.
"""

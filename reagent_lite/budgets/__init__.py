"""Keeping a trained policy within `constraints`, by a Lagrange multiplier for each metric.

    fitting       policy iteration on the Lagrangian, and the trade-off curves: start here
    policies      the trained policy at any multipliers, for finite and for continuous actions
    regression    fitting the networks that predict an action's metrics
    occupancy     the states that a policy would visit, and so its metrics per decision
    multipliers   the search for the multipliers at which the metrics meet their limits

`training.pricing` has the networks that are exported, and `cpe.constraints` the report's check.
"""

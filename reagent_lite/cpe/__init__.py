"""Counterfactual policy evaluation: what a policy would earn, from another policy's logs.

`estimators`, `weights` and `intervals` are pure functions on arrays. `value_model` fits what they
need, `verdict` judges what they give, and `assess` joins these into a `report`.
"""

"""Learning a policy from transitions.

To follow one update, read `trainer.py`, then a file in `algorithms/`, then `losses.py`.
"""

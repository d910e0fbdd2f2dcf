"""Training in an environment: one learner, and actors in its process or on Ray.

`actor.py` plays, `pool.py` and `ray_pool.py` run the actors, and `learner.py` has the training
loops of the replay-based algorithms and of PPO.
"""

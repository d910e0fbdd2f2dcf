"""Whether logs suit reinforcement learning, by double machine learning. Start at `examine`."""

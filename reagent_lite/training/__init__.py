"""Learning a policy from transitions: networks, losses, one loop, checkpoints, devices."""

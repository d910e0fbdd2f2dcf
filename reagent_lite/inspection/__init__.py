"""Whether logs suit reinforcement learning: what actions change, and whether that matters."""

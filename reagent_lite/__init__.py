"""Offline reinforcement learning from logged decisions."""

"""Transitions as arrays: choosing episodes, reading them within a memory budget, encoding them."""

"""Commands for evaluation."""

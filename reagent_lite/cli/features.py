"""Commands for features."""

"""Commands for environments."""

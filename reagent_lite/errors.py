"""The errors that users are meant to read."""


class InputError(ValueError):
    """Bad data or settings. The message names the file, row or key, and the mend. Exit status 2."""


class ModelError(RuntimeError):
    """A model that must not be used: it diverged, or its export differs from it. Exit status 1."""

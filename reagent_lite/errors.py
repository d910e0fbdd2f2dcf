"""The errors that users are meant to read."""


class InputError(ValueError):
    """Bad data or settings. The message names the file, row or key, and the mend. Exit status 2."""


class ModelError(RuntimeError):
    """A model that must not be used: it diverged, or its export differs from it. Exit status 1."""


def newer_format(what: object, version: object, known: int) -> InputError:
    return InputError(
        f"{what} has format version {version}, and this reagent-lite reads up to {known}. "
        "Upgrade reagent-lite."
    )

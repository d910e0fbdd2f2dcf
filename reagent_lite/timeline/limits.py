"""Limits on input, far above real use, so that a wrong file is refused before it fills memory."""

MAX_FEATURES = 20_000
MAX_ACTIONS = 100_000
MAX_LINE_BYTES = 32 * 2**20
MAX_NESTING = 64

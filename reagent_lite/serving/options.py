"""How a service is run: what `serve` hands to each worker."""

from dataclasses import dataclass, field
from pathlib import Path

TOKEN_VARIABLE = "REAGENT_LITE_TOKEN"


@dataclass(frozen=True)
class ServeOptions:
    """See `serve` for what each means."""

    bundle: Path
    log_dir: Path | None
    fsync: bool
    rotate_mb: float
    rotate_seconds: float
    drain_seconds: int
    seed: int | None
    token: str | None = field(repr=False)

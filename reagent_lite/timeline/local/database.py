"""A DuckDB database that keeps to `memory_gb`, for the local engine and for Spark's driver."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb

from reagent_lite.errors import InputError
from reagent_lite.settings import Settings

_GB_PER_THREAD = 0.75


def thread_count(settings: Settings) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, int(settings.memory_gb / _GB_PER_THREAD)))


@contextmanager
def connect(settings: Settings, scratch: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    """A database in memory that spills to `scratch`."""
    config: dict[str, Any] = {
        "temp_directory": str(scratch / "duckdb"),
        "memory_limit": f"{settings.memory_gb * 400:.0f}MB",  # the rest is for Arrow's tables
        "threads": thread_count(settings),
        "autoinstall_known_extensions": False,
    }
    try:
        with duckdb.connect(config=config) as db:
            db.execute("SET GLOBAL TimeZone = 'UTC'")
            yield db
    except duckdb.Error as error:
        # DuckDB sets max_temp_directory_size from the disk's free space.
        if "max_temp_directory_size" in str(error):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
        raise_if_disk_is_full(error)
        if isinstance(error, duckdb.OutOfMemoryException):
            raise InputError(
                f"The logs do not fit in memory_gb={settings.memory_gb:g}, which must hold the "
                "longest episode. Raise it, or check that mdp_id tells episodes apart."
            ) from error
        raise


def raise_if_disk_is_full(error: Exception) -> None:
    """DuckDB and Spark give the system's error only as text. As an OSError it gets its message."""
    for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        if os.strerror(code) in str(error):
            raise OSError(code, os.strerror(code)) from error

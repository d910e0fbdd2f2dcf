"""`serve`: the action service."""

import ipaddress
import os
import socket
from pathlib import Path

from reagent_lite.console import note, warn
from reagent_lite.errors import InputError
from reagent_lite.output import PathLike
from reagent_lite.serving.counters import new_block
from reagent_lite.serving.metrics import Metrics
from reagent_lite.serving.options import TOKEN_VARIABLE, ServeOptions
from reagent_lite.serving.service import Service
from reagent_lite.serving.worker import run_worker, supervise


def serve(
    bundle: PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    workers: int = 1,
    log_dir: PathLike | None = None,
    fsync: bool = False,
    rotate_mb: float = 128,
    rotate_seconds: float = 3600,
    drain_seconds: int = 1,
    seed: int | None = None,
) -> None:
    """Serve the bundle, and whatever later replaces it at that path, until SIGTERM or SIGINT.

    With `log_dir`, each decision and feedback is logged before it is answered; with `fsync`, on
    the disk itself. A log file is closed at `rotate_mb` or after `rotate_seconds`. After a signal
    the service is not ready but still answers for `drain_seconds`. `seed` fixes the exploratory
    draws. Port 0 takes a free one. If REAGENT_LITE_TOKEN is set, callers must send it.
    """
    for name, is_valid, rule in (
        ("port", 0 <= port <= 65535, "from 0 to 65535"),
        ("workers", workers >= 1, "at least 1"),
        ("rotate-mb", 0 < rotate_mb <= 2**20, "above 0 and at most 1048576"),
        ("rotate-seconds", rotate_seconds > 0, "above 0"),
        ("drain-seconds", 0 <= drain_seconds <= 3600, "from 0 to 3600"),
        ("seed", seed is None or seed >= 0, "at least 0"),
        ("fsync", not fsync or log_dir is not None, "given with --log-dir"),
    ):
        if not is_valid:
            raise InputError(f"--{name} must be {rule}.")
    options = ServeOptions(
        bundle=Path(bundle).absolute(),  # not resolved: a link is followed anew when it changes
        log_dir=None if log_dir is None else Path(log_dir).absolute(),
        fsync=fsync,
        rotate_mb=rotate_mb,
        rotate_seconds=rotate_seconds,
        drain_seconds=drain_seconds,
        seed=seed,
        token=_token(),
    )
    with _bind(host, port) as listener:
        # Loaded here even for several workers, so that a bad bundle is refused once, and at once.
        service = Service(options, Metrics([new_block(shared=False)], 0))
        listener.listen(2048)
        address, port = listener.getsockname()[:2]
        if options.token is None and not ipaddress.ip_address(address).is_loopback:
            warn(f"Anyone who can reach this port can use the service. Set {TOKEN_VARIABLE}.")
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        note(f"Serving model {service.decider.manifest.model_version} at {url}")
        if workers == 1:
            run_worker(service, listener)
        else:
            supervise(options, workers, listener)


def _token() -> str | None:
    token = os.environ.get(TOKEN_VARIABLE)
    if token is None:
        return None
    token = token.strip()
    # An empty one is a secret that failed to arrive, not a wish for an open service.
    if not (token and token.isascii() and token.isprintable()):
        raise InputError(f"{TOKEN_VARIABLE} must be printable ASCII, not empty. Mend or unset it.")
    return token


def _bind(host: str, port: int) -> socket.socket:
    listener = None
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda one: one[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        cause = getattr(error, "strerror", None) or "not a host name"
        raise InputError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port."
        ) from error
    return listener

"""Starting the other ranks for `--devices N`, as child processes of rank 0.

`torch.distributed.run` makes every rank a new process. Here the caller stays rank 0, so it keeps
its DataFrame, gets the report, and may be a notebook. That also spares a supervising process: a
16-update run on two ranks took 17.5 CPU-seconds this way, and 21.7 through `torch.distributed.run`.
"""

import os
import pkgutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from reagent_lite.console import is_shown, messages, show_progress
from reagent_lite.errors import InputError, ModelError
from reagent_lite.output import scratch_folder
from reagent_lite.training.distributed import ProcessGroup, process_group
from reagent_lite.training.encoder import EncoderFactory, import_path
from reagent_lite.training.offline import train_worker_rank

_GRACE_SECONDS = 20


@contextmanager
def local_group(
    size: int, device_type: str, transitions: Path, encoder: EncoderFactory | None = None
) -> Iterator[ProcessGroup]:
    """Be rank 0 of `size`. The children end with this process, however it ends."""
    device = _device(device_type, 0)
    if size == 1:
        yield ProcessGroup(device=device)
        return
    with ExitStack() as stack:
        threads = torch.get_num_threads()
        threads_per_rank = max(1, threads // size)
        torch.set_num_threads(threads_per_rank)
        stack.callback(torch.set_num_threads, threads)
        if sys.platform == "linux" and "GLOO_SOCKET_IFNAME" not in os.environ:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # one machine: listen on loopback only
            stack.callback(os.environ.pop, "GLOO_SOCKET_IFNAME")
        address = (stack.enter_context(scratch_folder()) / "store").as_uri()
        shared = [str(size), device_type, address, str(transitions), str(is_shown())]
        if encoder is not None:
            shared.append(import_path(encoder))
        children = []
        for rank in range(1, size):
            children.append(stack.enter_context(_start([str(rank), *shared], threads_per_rank)))
            stack.callback(children[-1].kill)
        finished = threading.Event()
        stack.callback(finished.set)
        for rank, child in enumerate(children, 1):
            if not (child.stdout and child.stdout.readline()):
                raise ModelError(f"Rank {rank} failed to start (exit status {child.wait()}).")
            threading.Thread(target=_watch, args=(child, rank, finished), daemon=True).start()
        with process_group(0, size, device, address) as group:
            yield group
            group.barrier()  # every rank has trained, so none is killed inside a collective


def _device(device_type: str, rank: int) -> torch.device:
    return torch.device("cuda", rank) if device_type == "cuda" else torch.device("cpu")


def _start(arguments: list[str], threads: int) -> "subprocess.Popen[bytes]":
    # The caller's import path lets the child find the encoder's module.
    overrides = {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | overrides,
        start_new_session=True,  # Ctrl+C goes to rank 0 alone, which ends the others
    )


def _watch(child: "subprocess.Popen[bytes]", rank: int, finished: threading.Event) -> None:
    """Gloo notices a dead peer and raises. NCCL would wait, so then the process is ended here."""
    if child.wait() != 0 and not finished.wait(_GRACE_SECONDS):
        # Printed even by a silent library, since it stands in for an exception's traceback.
        messages.print(f"error: Rank {rank} died. `--resume` continues from the last checkpoint.")
        os._exit(1)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent's end of the pipe closes
    os._exit(1)


def _main(
    rank: str,
    size: str,
    device_type: str,
    address: str,
    transitions: str,
    shown: str,
    encoder_path: str | None = None,
) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    show_progress(shown == "True")
    # The pipe to the parent carries one line. Whatever the encoder's module prints goes to stderr.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as to_parent:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        encoder = pkgutil.resolve_name(encoder_path) if encoder_path else None
        print("ready", file=to_parent)
    device = _device(device_type, int(rank))
    try:
        with process_group(int(rank), int(size), device, address) as group:
            train_worker_rank(transitions, group, encoder)
            group.barrier()
    except (InputError, ModelError):
        sys.exit(1)  # rank 0 meets the same error, and explains it


if __name__ == "__main__":
    _main(*sys.argv[1:])

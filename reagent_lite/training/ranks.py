"""The ranks that follow the leader: their work, and starting them for `--devices N`."""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from reagent_lite.console import messages
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.split import split_episodes
from reagent_lite.errors import InputError, ModelError
from reagent_lite.timeline import LogSource, open_transitions
from reagent_lite.training.devices import Team, joined, pick_device
from reagent_lite.training.feed import Feed, without_outliers
from reagent_lite.training.loop import train
from reagent_lite.training.plan import Plan

_GRACE_SECONDS = 20


def follow(team: Team, data: LogSource) -> None:
    """Train this rank's shard by the leader's plan."""
    plan = Plan.model_validate_json(team.from_leader(""))
    settings = plan.settings
    with open_transitions(data, settings) as transitions:
        if plan.trained_on and plan.trained_on.fingerprint != transitions.manifest.fingerprint:
            raise InputError(
                f"Rank {team.rank} was given other data than rank 0. Give all one path."
            )
        dataset = Dataset(transitions)
        episodes = without_outliers(
            dataset, split_episodes(dataset, settings.split).train, settings
        )
        train(plan, Feed(dataset, episodes, plan, team), team, None)


@contextmanager
def local_team(size: int, choice: str, transitions: Path) -> Iterator[Team]:
    """Lead `size - 1` child processes, which end with this one however it ends."""
    device = pick_device(choice, 0, size)
    if size == 1:
        yield Team(device=device)
        return
    with ExitStack() as stack:
        threads = torch.get_num_threads()
        each = max(1, threads // size)
        torch.set_num_threads(each)
        stack.callback(torch.set_num_threads, threads)
        if sys.platform == "linux" and "GLOO_SOCKET_IFNAME" not in os.environ:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # one machine: listen on loopback only
            stack.callback(os.environ.pop, "GLOO_SOCKET_IFNAME")
        address = (Path(stack.enter_context(tempfile.TemporaryDirectory())) / "store").as_uri()
        over = threading.Event()
        children = []
        for rank in range(1, size):
            arguments = [str(rank), str(size), choice, address, str(transitions)]
            child = subprocess.Popen(
                [sys.executable, "-m", "reagent_lite.training.ranks", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"OMP_NUM_THREADS": str(each)},
            )
            children.append(stack.enter_context(child))
            stack.callback(child.kill)
        stack.callback(over.set)
        for rank, child in enumerate(children, 1):
            if not (child.stdout and child.stdout.readline()):
                raise ModelError(f"Rank {rank} failed to start (exit status {child.wait()}).")
            threading.Thread(target=_watch, args=(child, rank, over), daemon=True).start()
        with joined(0, size, device, address) as team:
            yield team


def _watch(child: "subprocess.Popen[bytes]", rank: int, over: threading.Event) -> None:
    """Gloo notices a dead peer and raises. NCCL would wait, so then the process is ended here."""
    if child.wait() != 0 and not over.wait(_GRACE_SECONDS):
        messages.print(f"error: rank {rank} died. `--resume` goes on from the last checkpoint.")
        os._exit(1)


def _end_with_leader() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the leader's end of the pipe closes
    os._exit(1)


def _main(rank: str, size: str, choice: str, address: str, transitions: str) -> None:
    threading.Thread(target=_end_with_leader, daemon=True).start()
    device = pick_device(choice, int(rank), int(size))
    print("ready", flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # nobody reads that pipe again
    try:
        with joined(int(rank), int(size), device, address) as team:
            follow(team, transitions)
    except (InputError, ModelError):
        sys.exit(1)  # the leader meets the same error, and explains it


if __name__ == "__main__":
    _main(*sys.argv[1:])

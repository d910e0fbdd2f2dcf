"""The `collect` command."""

import hashlib
import logging
from collections.abc import Iterator
from typing import overload

import pandas as pd

from reagent_lite.bundle.runtime import Bundle
from reagent_lite.console import progress_bar
from reagent_lite.envs.actors import Actor, RandomActor, bundle_actor
from reagent_lite.envs.adapter import Adapter, make_env
from reagent_lite.envs.log_files import Rows, log_rows, to_table, write_logs
from reagent_lite.envs.play import check_counts, play
from reagent_lite.output import PathLike, claim

_log = logging.getLogger(__name__)

_CHUNK_ROWS = 5_000
# A bundle is faster on a batch of copies, but each copy leaves one episode unfinished.
_STEPS_PER_COPY, _MAX_COPIES = 3_000, 64


@overload
def collect(
    env: str, steps: int, output: None = None, *, policy: PathLike = "random", seed: int = 0
) -> pd.DataFrame: ...
@overload
def collect(
    env: str, steps: int, output: PathLike, *, policy: PathLike = "random", seed: int = 0
) -> None: ...
def collect(
    env: str,
    steps: int,
    output: PathLike | None = None,
    *,
    policy: PathLike = "random",
    seed: int = 0,
) -> pd.DataFrame | None:
    """Log a policy's decisions in a Gymnasium environment, with their true propensities.

    Args:
        env: A Gymnasium id, or `MODULE:ID` to import a module that registers it first.
        steps: How many decisions to log.
        output: A `.parquet`, `.jsonl` or `.csv` file to write. The last two may be compressed.
        policy: The behavior policy: `"random"` for uniform, or the path of a bundle or a run.
        seed: Seeds the environment and the policy.

    Returns:
        The logs as a DataFrame, a row for each decision, or None if they went to `output`.

    Example:
        >>> logs = rl.collect("reagent_lite/Notification-v0", 20_000)
        >>> rl.inspect(logs).verdict
        'sequential'
    """
    check_counts(seed, steps=steps)
    if output is None:
        return to_table(_play_chunks(env, steps, policy, seed)).to_pandas()
    with claim(output):
        write_logs(_play_chunks(env, steps, policy, seed), output)
    _log.info(f"Logged {steps:,} steps of {env} in {output}.")
    return None


def _play_chunks(env: str, steps: int, policy: PathLike, seed: int) -> Iterator[Rows]:
    """The logs, in chunks of whole episodes."""
    with make_env(env) as sample:
        adapter = Adapter(sample)
    actor: Actor
    if policy == "random":
        actor, version, copies = RandomActor(adapter, seed), None, 1
    else:
        bundle = Bundle(policy)
        actor = bundle_actor(bundle, adapter, seed, greedy=False)
        version = bundle.manifest.model_version
        copies = min(steps // _STEPS_PER_COPY + 1, _MAX_COPIES)
    # Episode ids start with this, so that the logs of different runs can be read together.
    run = hashlib.sha256(f"{adapter.name} {version} {seed} {steps}".encode()).hexdigest()[:8]
    rows: Rows = []
    with progress_bar() as progress:
        task = progress.add_task("Collecting", total=steps)
        for episode in play(env, adapter, actor, copies=copies, seed=seed, steps=steps):
            if len(rows) >= _CHUNK_ROWS:
                yield rows
                rows = []
            rows += log_rows(episode, f"{run}-{episode.number}", version)
            progress.advance(task, len(episode.steps))
        yield rows

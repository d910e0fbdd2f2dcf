"""The `collect` command."""

import hashlib
from collections.abc import Iterable, Iterator

from reagent_lite.bundle.runtime import Bundle
from reagent_lite.console import note, progress_bar
from reagent_lite.envs.actors import Actor, BundleActor, RandomActor
from reagent_lite.envs.adapter import Adapter, make_env
from reagent_lite.envs.log_files import Rows, write_logs
from reagent_lite.envs.play import Episode, check_counts, play
from reagent_lite.output import PathLike

_CHUNK_ROWS = 5_000
_STEPS_A_COPY = 3_000  # each copy of the environment leaves one episode unfinished


def collect(
    env: str, steps: int, output: PathLike, *, policy: PathLike = "random", seed: int = 0
) -> None:
    """Log this many steps of a Gymnasium environment, under a bundle or the uniform policy."""
    check_counts(seed, steps=steps)
    with make_env(env) as sample:
        adapter = Adapter(sample)
    actor: Actor
    if policy == "random":
        actor, version, copies = RandomActor(adapter, seed), None, 1
    else:
        bundle = Bundle(policy)
        actor = BundleActor(bundle, adapter, seed, greedy=False)
        version, copies = bundle.manifest.model_version, min(steps // _STEPS_A_COPY + 1, 64)
    # Files from different runs can then be read together without their episodes colliding.
    run = hashlib.sha256(f"{adapter.name} {version} {seed} {steps}".encode()).hexdigest()[:8]
    episodes = play(env, adapter, actor, copies=copies, seed=seed, steps=steps)
    write_logs(_chunks(episodes, run, version, steps), output)
    note(f"Logged {steps:,} steps of {adapter.name} in {output}.")


def _chunks(
    episodes: Iterable[Episode], run: str, version: str | None, steps: int
) -> Iterator[Rows]:
    rows: Rows = []
    with progress_bar() as progress:
        task = progress.add_task("Collecting", total=steps)
        for episode in episodes:
            if len(rows) >= _CHUNK_ROWS:
                yield rows
                rows = []
            rows += _rows(episode, f"{run}-{episode.number}", version)
            progress.advance(task, len(episode.steps))
        yield rows


def _rows(episode: Episode, mdp_id: str, version: str | None) -> Rows:
    rows: Rows = [
        {
            "mdp_id": mdp_id,
            "sequence_number": number,
            "state_features": step.state,
            "action": step.decision.action,
            "action_probability": step.decision.probability,
            "possible_actions": step.offer,
            "action_index": step.decision.index,
            "action_probabilities": step.decision.probabilities,
            "reward": step.reward,
            "metrics": step.metrics,
            "terminal": False,
            "next_state_features": None,
            "possible_next_actions": None,
            "model_version": version,
        }
        for number, step in enumerate(episode.steps)
    ]
    if episode.terminal:
        rows[-1]["terminal"] = True
    else:
        rows[-1] |= {"next_state_features": episode.state, "possible_next_actions": episode.offer}
    return rows

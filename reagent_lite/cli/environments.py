"""Commands that play Gymnasium environments."""

from pathlib import Path
from typing import Annotated

import typer

from reagent_lite.cli.app import BundlePath, app

EnvId = Annotated[
    str, typer.Option(metavar="ID", help="A Gymnasium id, or MODULE:ID to import MODULE first.")
]
Seed = Annotated[int, typer.Option(metavar="S", help="Seeds the environment and the policy.")]


@app.command()
def collect(
    env: EnvId,
    steps: Annotated[int, typer.Option(metavar="N", help="How many decisions to log.")],
    output: Annotated[Path, typer.Option(metavar="FILE", help="A .parquet, .jsonl or .csv file.")],
    policy: Annotated[
        str, typer.Option(metavar="random|BUNDLE", help="The behavior policy.")
    ] = "random",
    seed: Seed = 0,
) -> None:
    """Log decisions in a Gymnasium environment."""
    from reagent_lite.pipeline.collect import collect

    collect(env, steps, output, policy=policy, seed=seed)


@app.command()
def rollout(
    bundle: BundlePath,
    env: EnvId,
    episodes: Annotated[int, typer.Option(metavar="N", help="How many episodes to play.")],
    seed: Seed = 0,
    greedy: Annotated[bool, typer.Option("--greedy", help="Play without exploration.")] = False,
) -> None:
    """Measure a policy's true return in a Gymnasium environment, and print it as JSON."""
    from reagent_lite.pipeline.rollout import rollout

    print(rollout(bundle, env, episodes, seed=seed, greedy=greedy).model_dump_json())

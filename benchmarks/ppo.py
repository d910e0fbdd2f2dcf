"""PPO with default settings, beside Stable-Baselines3's with the same ones.

    python -m venv .venv-sb3 && .venv-sb3/bin/pip install torch==2.13.0 stable-baselines3
    python -m benchmarks.ppo [.venv-sb3/bin/python] [--seeds 0 1 2 3 4] [--envs CartPole-v1]

Both sample their policy in 100 fresh episodes. The speeds are of the training loops alone.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import reagent_lite as rl
from benchmarks.online import last_event
from reagent_lite.training.run import Run


def ours(env: str, settings: rl.Settings, run: Path) -> dict[str, float]:
    report = rl.train_online(env, run, settings=settings)
    return {
        "return": rl.rollout(run, env, 100, seed=1000).mean_return,
        "last test": report.training.curves["ppo"].get("served_return", [[None]])[-1][-1],
        "steps_per_second": last_event(run, "environment_steps_per_second"),
    }


def theirs(python: str, env: str, run: Path) -> dict[str, float]:
    """With the settings that our run had."""
    plan = Run(run).plan
    settings, [recipe] = plan.settings, plan.recipes
    same = {
        "steps": int(last_event(run, "environment_steps")),
        "envs": settings.online.envs,
        "hidden": recipe.hidden,
        "learning_rate": recipe.learning_rate,
        "n_steps": settings.ppo.rollout_steps,
        "batch_size": recipe.batch_size,
        "n_epochs": settings.ppo.epochs,
        "gamma": settings.gamma,
        "gae_lambda": settings.ppo.gae_lambda,
        "clip_range": recipe.clip_range,
        "ent_coef": recipe.entropy_weight,
        "vf_coef": recipe.value_weight,
        "max_grad_norm": recipe.max_gradient_norm,
    }
    script = Path(__file__).with_name("sb3_side.py")
    command = [Path(python).absolute(), script, env, str(settings.seed), json.dumps(same)]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", nargs="?", help="the Python of Stable-Baselines3's environment")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--envs", nargs="+", default=["CartPole-v1", "Acrobot-v1"])
    parser.add_argument("--set", action="append", default=[], help="a setting, as for `train`")
    options = parser.parse_args()
    for seed in options.seeds:
        for env in options.envs:
            settings = rl.load_settings({"algorithm": "ppo", "seed": seed}, options.set)
            with tempfile.TemporaryDirectory() as folder:
                result = {"env": env, "seed": seed, "ours": ours(env, settings, Path(folder))}
                if options.python:
                    result["sb3"] = theirs(options.python, env, Path(folder))
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()

"""Store samples of the runs that only format version 2 can hold, for their learner's sake.

    python -m tools.freeze_learners tests/formats/learners/NAME.zip

Add an archive whenever the run's format version rises. Never replace a released one.
"""

from pathlib import Path

import orjson

import reagent_lite as rl
from tools.freeze_formats import NOTIFICATION, TINY, freeze

ONE_RECIPE = TINY | {"training.n_step": 1}
ONLINE = {"warm_up_steps": 200, "tests": 1, "test_episodes": 2, "report_steps": 200}


def write_samples() -> None:
    logs = rl.collect(NOTIFICATION, 1500)
    rl.train_offline(logs, "factored", settings=TINY | {"algorithm": "factored"})
    rl.train_offline(logs, "iql", settings=TINY | {"algorithm": "iql"})
    rl.train_offline(logs, "budget", settings=ONE_RECIPE | {"constraints": {"sends": 0.2}})
    rl.train_offline(logs, "ensemble", settings=ONE_RECIPE, devices=2)
    rl.train_online(NOTIFICATION, "ppo", settings=TINY | {"algorithm": "ppo", "online": ONLINE})
    requests = [{"state_features": state} for state in logs["state_features"][:5]]
    answers = {
        run.name: [
            {key: answer[key] for key in ("q_values", "probabilities")}
            for answer in rl.Policy(run).act_batch(requests)
        ]
        for run in sorted(Path().iterdir())
    }
    Path("decisions.json").write_bytes(orjson.dumps({"requests": requests, "answers": answers}))


if __name__ == "__main__":
    freeze(write_samples)

"""Store samples of the formats that hold a history, times, lists of ids and an item table.

    python -m tools.freeze_inputs tests/formats/inputs/NAME.zip

Add an archive whenever one of these formats' versions rises. Never replace a released one.
"""

from pathlib import Path

import httpx
import numpy as np
import orjson
import pandas as pd

import reagent_lite as rl
from reagent_lite.serving.child import running_service
from tools.freeze_formats import NOTIFICATION, TINY, freeze

START = pd.Timestamp("2024-03-01", tz="UTC")
ITEMS, ROWS = 40, 300
STATE = {"signup": "2024-02-20T09:30:00Z", "liked": ["t1", "t4", "unseen"]}
NEW_ITEM = {"sku": "new", "price": 3.5}


def write_items_run() -> list[dict[str, object]]:
    """One-step logs with a time and a list of ids, whose items' ids get learned vectors."""
    rng = np.random.default_rng(0)
    items = pd.DataFrame({"sku": [f"i{n}" for n in range(ITEMS)], "price": np.arange(ITEMS) / 4})
    items.to_parquet("items.parquet")
    candidates = np.argsort(rng.random((ROWS, ITEMS)), axis=1)[:, :3]
    logs = pd.DataFrame(
        {
            "timestamp": START + pd.to_timedelta(np.arange(ROWS), "h"),
            "signup": START - pd.to_timedelta(rng.integers(1000, size=ROWS), "h"),
            "liked": [[f"t{n}" for n in rng.integers(6, size=2)] for _ in range(ROWS)],
            "possible_actions": items["sku"].to_numpy()[candidates].tolist(),
            "action": items["sku"].to_numpy()[candidates[:, 0]],
            "action_probability": 1 / 3,
            "reward": candidates[:, 0] % 2,
        }
    )
    settings = {"one_step": True, "columns.state_features": list(STATE)}
    settings |= {"items.path": "items.parquet", "items.key": "sku"}
    rl.build_timeline(logs, "item-transitions", settings=settings)
    Path("items.parquet").unlink()
    settings = {"normalization.time_zone": "Europe/Berlin", "normalization.embedding_size": 2}
    rl.normalize("item-transitions", "items.json", settings=settings)
    rl.train_offline("item-transitions", "items", settings=TINY | settings)
    request = {"timestamp": "2024-03-05T12:00:00Z", "possible_actions": ["i1", "i2", NEW_ITEM]}
    return [request | {"state_features": state} for state in (STATE, {"liked": []})]


def write_history_run() -> list[dict[str, object]]:
    logs = rl.collect(NOTIFICATION, 400)
    settings = {"history.steps": 2, "training.n_step": 1, "algorithm": "dqn"}
    rl.normalize(logs, "history.json", settings=settings)
    rl.train_offline(logs, "history", settings=TINY | settings)
    steps = logs[["state_features", "action", "reward"]][:4].to_dict("records")
    steps[2]["reward"] = None
    return [
        {"state_features": step["state_features"], "history": steps[:number]}
        for number, step in enumerate(steps)
    ]


def write_samples() -> None:
    requests = {"items": write_items_run(), "history": write_history_run()}
    q_values = {
        run: [decision["q_values"] for decision in rl.Policy(run).act_batch(of_run)]
        for run, of_run in requests.items()
    }
    Path("decisions.json").write_bytes(orjson.dumps({"requests": requests, "q_values": q_values}))
    for run, of_run in requests.items():
        with (
            running_service(run, log_dir=f"served-{run}") as url,
            httpx.Client(base_url=url, trust_env=False) as http,
        ):
            for request in of_run:
                decision = http.post("/v1/act", json=request).json()["decision_id"]
                http.post("/v1/feedback", json={"decision_id": decision, "reward": 1})


if __name__ == "__main__":
    freeze(write_samples)

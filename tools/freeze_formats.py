"""Store one small sample of everything that this version writes, for later versions to open.

    python -m tools.freeze_formats tests/formats/NAME.zip

Add an archive whenever a format's version rises. Never replace one.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import httpx
import pandas as pd
import torch

import reagent_lite as rl
from reagent_lite.serving.child import running_service

TINY = {"network.hidden": [4], "training.steps": 48, "training.candidates": 1}
NOTIFICATION = "reagent_lite/Notification-v0"
RUNS = {
    "rainbow": (NOTIFICATION, {"algorithm": "rainbow", "training.safeguard": "bcq"}),
    "parametric": ("reagent_lite/JoinOrder-v0", {}),
    "continuous": ("Pendulum-v1", {}),
}


def request_for(run: str) -> dict[str, object]:
    inputs = json.loads(Path(run, "policy", "manifest.json").read_bytes())["inputs"]

    def values(role: str, end: str) -> dict[str, object]:
        return {f["name"]: (f.get("categories") or [f.get(end)])[0] for f in inputs[role]}

    request: dict[str, object] = {"state_features": values("state_features", "high")}
    if inputs["action_kind"] == "parametric":
        request["possible_actions"] = [values("action_features", end) for end in ("low", "high")]
    return request


def write_weighted_test() -> None:
    """An A/B test with no state features, of whose rows without a click one in four was kept."""
    rows = [("a", 1, 1.0)] * 20 + [("a", 0, 4.0)] * 45 + [("b", 1, 1.0)] * 80 + [("b", 0, 4.0)] * 30
    settings = {"one_step": True, "columns.weight": "weight", "columns.state_features": []}
    settings["logs.action_probability"] = 0.5
    logs = pd.DataFrame(rows, columns=["action", "reward", "weight"])
    rl.build_timeline(logs, "weighted", settings=settings)
    rl.compare(
        "weighted", {name: lambda s, name=name: [name] * len(s) for name in "ab"}, "compared"
    )


def write_samples() -> None:
    write_weighted_test()
    rl.collect(NOTIFICATION, 800, "logs.parquet")
    rl.build_timeline("logs.parquet", "transitions")
    rl.normalize("transitions", "normalization.json")
    rl.tune("transitions", "search", 1, settings=TINY)
    rl.train_offline(
        "transitions", "encoder", settings=TINY, encoder=lambda width: torch.nn.Linear(width, 3)
    )
    for name, (env, settings) in RUNS.items():
        rl.collect(env, 800, "logs.parquet")
        rl.train_offline("logs.parquet", name, settings=TINY | {"training.n_step": 1} | settings)
    requests = {run: request_for(run) for run in ("search", *RUNS)}
    answers = {run: rl.Policy(run, seed=0).act(**request) for run, request in requests.items()}
    Path("decisions.json").write_text(json.dumps({"requests": requests, "answers": answers}))
    with (
        running_service("search", log_dir="served") as url,
        httpx.Client(base_url=url, trust_env=False) as http,
    ):
        for step in range(3):
            body = requests["search"] | {"mdp_id": "a", "sequence_number": step}
            decision = http.post("/v1/act", json=body).json()["decision_id"]
            http.post("/v1/feedback", json={"decision_id": decision, "reward": step})
    Path("logs.parquet").unlink()


def freeze(write: Callable[[], None]) -> None:
    """Archive what `write` leaves in an empty working directory, under the name in `sys.argv`."""
    archive = Path(sys.argv[1]).absolute()
    if archive.exists():
        sys.exit(f"{archive} exists, and users may have stored the like. Give a new name.")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write()
        # These are not read back, and name the machine that wrote them.
        for folder in list(Path().rglob("tensorboard")):
            shutil.rmtree(folder)
        for file in list(Path().rglob("report.html")):
            file.unlink()
        shutil.make_archive(str(archive.with_suffix("")), "zip")


if __name__ == "__main__":
    freeze(write_samples)

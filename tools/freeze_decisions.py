"""Record how this version decides with the bundles of a stored archive, for later ones to match.

    python -m tools.freeze_decisions tests/formats/NAME.zip

It writes NAME-decisions.json. Run it once, with the version that wrote the archive.
"""

import json
import random
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import reagent_lite as rl

REQUESTS = 12


def draw_features(features: list[dict[str, Any]], rng: random.Random) -> dict[str, Any]:
    """Mostly ordinary values; after the first, some are missing, unseen or out of range."""
    values: dict[str, Any] = {}
    for feature in features:
        if feature["categories"]:
            ordinary, odd = rng.choice(feature["categories"]), "unseen"
        else:
            ordinary = round(rng.uniform(feature["low"], feature["high"]), 3)
            odd = round(3 * feature["high"] + 1, 3)
        values[feature["name"]] = rng.choice([ordinary] * 6 + [odd, None]) if values else ordinary
    return values


def draw_request(inputs: dict[str, Any], rng: random.Random) -> dict[str, Any]:
    request: dict[str, Any] = {"state_features": draw_features(inputs["state_features"], rng)}
    if inputs["action_kind"] == "parametric":
        features, count = inputs["action_features"], rng.randint(1, 3)
        request["possible_actions"] = [draw_features(features, rng) for _ in range(count)]
    elif inputs["actions"] and rng.random() < 0.5:
        count = rng.randint(1, len(inputs["actions"]))
        request["possible_actions"] = rng.sample(inputs["actions"], count)
    return request


def record(run: Path) -> list[dict[str, Any]]:
    inputs = json.loads((run / "policy" / "manifest.json").read_bytes())["inputs"]
    policy, rng = rl.Policy(run, seed=0), random.Random(0)
    records = []
    for _ in range(REQUESTS):
        request = draw_request(inputs, rng)
        answer = policy.act(**request)
        del answer["decision_id"]
        records.append({"run": run.name, "request": request, "answer": answer})
    return records


if __name__ == "__main__":
    archive = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        shutil.unpack_archive(archive, scratch)
        runs = sorted(policy.parent for policy in Path(scratch).glob("*/policy"))
        lines = [json.dumps(each) for run in runs for each in record(run)]
    with archive.with_name(f"{archive.stem}-decisions.json").open("x", encoding="utf-8") as file:
        file.write("[\n" + ",\n".join(lines) + "\n]\n")

"""A catalog recommender: 1 of 50 candidates from 5,000 items, learned from 40,000 random requests.

    python -m benchmarks.catalog runs/catalog.jsonl --seeds 5

Each policy's click rate is exact for 3,000 new requests, without exploration. Ours is trained with
default settings and asked by ids. The boosted trees get all the logs, the item table joined in,
native categories, cross-fitted target encodings of the item and the brand, and the better of two
tree sizes by early stopping. A second model also gets the dot product of taste and style.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.preprocessing import TargetEncoder

import reagent_lite as rl
from reagent_lite.envs.adapter import Adapter
from reagent_lite.envs.catalog import CANDIDATES, Catalog

ENV = "reagent_lite/Catalog-v0"
REQUESTS, TEST_REQUESTS = 40_000, 3_000


def new_requests(env, seed):
    """The requests, and each candidate's chance of a click."""
    adapter, requests, chances = Adapter(env), [], []
    for number in range(TEST_REQUESTS):
        observed = adapter.observe(*env.reset(seed=2**31 + seed * TEST_REQUESTS + number))
        requests.append(
            {"state_features": observed.state_features, "possible_actions": observed[1]}
        )
        chances.append(env.click_chances(env.candidates))
    return requests, np.array(chances)


def joined(states, ids, items, with_product):
    chosen = items.set_index("item_id").loc[ids].reset_index()
    style = np.stack(chosen.pop("style"))
    frame = pd.concat([states.reset_index(drop=True), chosen], axis=1)
    frame[[f"style.{index}" for index in range(style.shape[1])]] = style
    if with_product:
        frame["product"] = (frame.filter(like="taste.").to_numpy() * style).sum(axis=1)
    return frame.astype(dict.fromkeys(["segment", "device", "category"], "category"))


def boosted_trees(logs, items, requests, seed, with_product):
    """[requests, candidates]: the predicted chances."""
    wide = ["item_id", "brand"]
    states = pd.DataFrame(logs["state_features"].tolist())
    train, encoder = joined(states, logs["action"], items, with_product), TargetEncoder()
    train[wide] = encoder.fit_transform(train[wide], logs["reward"])
    models = [
        HistGradientBoostingClassifier(
            learning_rate=0.06,
            max_iter=1000,
            max_leaf_nodes=leaves,
            min_samples_leaf=40,
            l2_regularization=5,
            n_iter_no_change=30,
            random_state=seed,
        ).fit(train, logs["reward"])
        for leaves in (8, 31)
    ]
    model = max(models, key=lambda each: each.validation_score_.max())
    asked = pd.DataFrame(requests)
    states = pd.DataFrame(asked["state_features"].tolist()).loc[asked.index.repeat(CANDIDATES)]
    test = joined(states, asked["possible_actions"].explode(), items, with_product)
    test[wide] = encoder.transform(test[wide])
    return model.predict_proba(test)[:, 1].reshape(-1, CANDIDATES)


def trial(seed, folder):
    env = Catalog()
    env.items.to_parquet(folder / "items.parquet")
    logs = rl.collect(ENV, REQUESTS, seed=seed)
    requests, chances = new_requests(env, seed)

    def click_rate(scores):
        return chances[np.arange(len(chances)), np.argmax(scores, axis=1)].mean()

    start = time.process_time()
    settings = {"items.path": folder / "items.parquet", "seed": seed}
    report = rl.train_offline(logs, folder / "run", settings=settings)
    training = time.process_time() - start
    policy = rl.Policy(folder / "run")
    start = time.process_time()
    probabilities = np.array([policy.act(**request)["probabilities"] for request in requests])
    milliseconds = 1000 * (time.process_time() - start) / len(requests)
    [chosen] = [each for each in report.training.candidates if each.chosen]
    true_lift = (probabilities * chances).sum(axis=1).mean() - chances.mean()
    return {
        "random": chances.mean(),
        "trees": click_rate(boosted_trees(logs, env.items, requests, seed, with_product=False)),
        "trees + product": click_rate(boosted_trees(logs, env.items, requests, seed, True)),
        "ours": click_rate(probabilities),
        "best": chances.max(axis=1).mean(),
        "ships": report.verdict == "ship",
        "covers": bool(report.lift.low <= true_lift <= report.lift.high),
        "checkpoint": f"{chosen.recipe}-{chosen.step}",
        "CPU s to train": training,
        "CPU ms a request": milliseconds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a file of finished trials, which is added to")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    arguments.results.touch()
    rows = list(map(json.loads, arguments.results.read_text().splitlines()))
    for seed in range(len(rows), arguments.seeds):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(trial(seed, Path(folder)))
        with arguments.results.open("a") as file:
            print(json.dumps(rows[-1]), file=file)
    table = pd.DataFrame(rows)
    print(table.round(3).to_string())
    print(table.drop(columns="checkpoint").astype(float).agg(["mean", "std"]).round(3).to_string())


if __name__ == "__main__":
    main()

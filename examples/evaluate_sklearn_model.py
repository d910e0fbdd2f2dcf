"""Find out from logs whether a scikit-learn model would beat the policy that made them."""

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import reagent_lite as rl

FEATURES = ["loyalty", "basket"]

# Made-up logs of a shop that gave a coupon to a random 30% of its visitors. A coupon makes new
# visitors buy, and only costs margin on loyal ones.
rng = np.random.default_rng(0)
logs = pd.DataFrame(rng.uniform(size=(20_000, 2)), columns=FEATURES)
coupon = rng.random(len(logs)) < 0.3
logs["action"] = np.where(coupon, "coupon", "none")
logs["action_probability"] = np.where(coupon, 0.3, 0.7)
logs["bought"] = rng.random(len(logs)) < np.where(coupon, 0.5, 0.1 + 0.6 * logs["loyalty"])
logs["reward"] = logs["bought"] * np.where(coupon, 0.8, 1.0)

# The rows that a model was fitted on would flatter it, so it is evaluated on the others.
train, test = logs[:10_000], logs[10_000:]
models = {
    action: LogisticRegression().fit(rows[FEATURES], rows["bought"])
    for action, rows in train.groupby("action")
}


def most_profitable(states: pd.DataFrame) -> np.ndarray:
    with_coupon = 0.8 * models["coupon"].predict_proba(states[FEATURES])[:, 1]
    without = models["none"].predict_proba(states[FEATURES])[:, 1]
    return np.where(with_coupon > without, "coupon", "none")


settings = {"one_step": True, "columns.state_features": FEATURES}
report = rl.evaluate(test, policy=most_profitable, settings=settings)
print(report)

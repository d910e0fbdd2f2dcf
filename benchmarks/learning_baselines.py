"""What the learners are compared with on narrow logs: boosted trees, and a simulator's best."""

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import StandardScaler

GAMMA = 0.99
TREES = {"early_stopping": True, "min_samples_leaf": 50, "max_leaf_nodes": 15, "random_state": 0}


def encoder(sample):
    """From features to a matrix. Text is one-hot, or left out if it has over 50 values."""
    levels = {
        name: np.unique(values) for name, values in sample.items() if values.dtype.kind in "OU"
    }

    def encode(features):
        columns = [values for name, values in features.items() if name not in levels]
        for name, known in levels.items():
            if len(known) <= 50:
                columns += [features[name] == level for level in known]
        return np.column_stack(columns).astype(float)

    return encode


def boosted_trees(population, logs):
    """By name, ways to choose an action. They learn from all the logs, with no test part."""
    logs = logs.sort_by([("mdp_id", "ascending"), ("sequence_number", "ascending")])
    features = {field.name: np.asarray(logs["state_features"].combine_chunks().field(field.name))
                for field in logs["state_features"].type}  # fmt: skip
    encode, count = encoder(features), len(population.actions)
    states = encode(features)
    action = pd.Index(population.actions).get_indexer(logs["action"].to_numpy())
    reward, ended = logs["reward"].to_numpy(), logs["terminal"].to_numpy()

    def pairs(states, action):
        return np.column_stack([states, np.eye(count)[action]])

    def of_each_action(predict, states):
        return np.column_stack(
            [predict(pairs(states, [each] * len(states))) for each in range(count)]
        )

    def greedy(model):
        return lambda features: of_each_action(model.predict, encode(features)).argmax(1)

    def regress(inputs, target, **options):
        return HistGradientBoostingRegressor(**TREES, max_iter=300).fit(inputs, target, **options)

    logged = pairs(states, action)
    rewards = regress(logged, reward)
    if population.horizon == 1:
        each = [regress(states[action == index], reward[action == index]) for index in range(count)]
        return {
            "one model": greedy(rewards),
            "a model for each action": lambda features: np.argmax(
                [model.predict(encode(features)) for model in each], axis=0
            ),
        }

    unit = logs["mdp_id"].to_numpy()
    continues = np.append(unit[1:] == unit[:-1], False)
    values = behavior_value(states, reward, ended, continues)
    endings = HistGradientBoostingClassifier(**TREES).fit(logged, ended)

    def reward_and_ending(features):
        states = encode(features)
        stays = of_each_action(lambda inputs: endings.predict_proba(inputs)[:, 0], states)
        future = GAMMA * stays * values.predict(states)[:, None]
        return (of_each_action(rewards.predict, states) + future).argmax(1)

    value, complete = values.predict(states), continues | ended
    td_error = reward + GAMMA * continues * np.roll(value, -1) - value
    advantages = regress(logged[complete], td_error[complete])
    return {"reward and ending": reward_and_ending, "TD advantage": greedy(advantages)}


def behavior_value(states, reward, ended, continues):
    """Fitted TD(0.9). A truncated episode's last row only serves to bootstrap from."""
    complete = continues | ended
    value = np.full(len(reward), reward.mean() / (1 - GAMMA * (1 - ended[complete].mean())))
    rows = np.random.default_rng(0).permutation(np.flatnonzero(complete))[:60_000]
    for _ in range(10):
        target = value
        for _ in range(26):
            following = np.roll(0.9 * target + 0.1 * value, -1)
            target = np.where(complete, reward + GAMMA * continues * following, value)
        options = TREES | {"early_stopping": False, "min_samples_leaf": 500}
        model = HistGradientBoostingRegressor(**options, max_iter=15, learning_rate=0.3)
        value = model.fit(states[rows], target[rows]).predict(states)
    return model


def best_with_simulator(population, units=10_000, rounds=3):
    """Policy iteration on true advantages, from rollouts of every action with the same luck.

    The policy sees only the features, as a learned one does.
    """
    rng, best = np.random.default_rng(0), population.rule
    choose, count = best, len(population.actions)
    for _ in range(rounds):
        state, visited = population.start(units // 4, rng), []
        for step in range(31):
            if step % 10 == 0:
                visited.append(dict(state))
            action = choose(population.observe(state))
            explores = rng.random(len(action)) < 0.1
            population.step(
                state, np.where(explores, rng.integers(count, size=len(action)), action), rng
            )
        state = {name: np.concatenate([each[name] for each in visited], -1) for name in state}
        q_values = []
        for action in range(count):
            following, luck = dict(state), np.random.default_rng(1)
            outcome = population.step(following, np.full(units, action), luck)
            future = population.returns(following, population.exploring(choose, 0), luck, GAMMA)
            q_values.append(
                outcome.expected_reward + GAMMA * (1 - outcome.ending_probability) * future
            )
        advantages = np.transpose(q_values - np.mean(q_values, axis=0))
        choose = _fit_policy(population.observe(state), advantages)
        best = max(best, choose, key=lambda each: population.value(population.exploring(each, 0)))
    return best


def _fit_policy(features, advantages):
    encode = encoder(features)
    scaler = StandardScaler().fit(encode(features))
    model = MLPRegressor(hidden_layer_sizes=[32], alpha=0.3, early_stopping=True, random_state=0)
    model.fit(scaler.transform(encode(features)), advantages / advantages.std())
    return lambda features: model.predict(scaler.transform(encode(features))).argmax(1)

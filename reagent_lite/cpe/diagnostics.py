"""Measurements of how well the logs support a policy's estimates. `gate` judges them."""

from dataclasses import dataclass

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.tree import DecisionTreeClassifier

from reagent_lite.arrays import Bools, Floats, Ints, take_groups
from reagent_lite.bundle.exploration import SquashedNormal
from reagent_lite.cpe import intervals
from reagent_lite.cpe.behavior import Propensities
from reagent_lite.cpe.estimators import row_mean
from reagent_lite.cpe.intervals import Estimate
from reagent_lite.cpe.problem import Problem, Target
from reagent_lite.cpe.report import Histogram, Shift
from reagent_lite.cpe.samples import Rows, Sample
from reagent_lite.settings import Settings
from reagent_lite.settings.evaluation import Gate

_MAX_LOG_WEIGHT = 100.0  # a larger weight is just as wrong, and its powers would overflow
_MAX_FIT_ROWS = 100_000
_MAX_SHIFTS = 20


@dataclass(frozen=True)
class Edge:
    feature: str | None
    """None for a history feature."""
    share: float
    """Of the policy's discounted steps."""


@dataclass(frozen=True)
class WeightSummary:
    mean: Estimate
    """Of the episodes' weights. It is 1 in expectation, as is `mean_ratio`, of single steps."""
    mean_ratio: Estimate
    largest_share: float
    top_percent_share: float
    histogram: Histogram


@dataclass(frozen=True)
class BehaviorChecks:
    """What the logs show of the behavior policy, whatever the target."""

    propensities: Propensities
    explores: bool
    propensity_excess: float | None
    never_taken: Bools
    """[C]: the candidates that it is known not to take."""


def check_behavior(
    problem: Problem, propensities: Propensities, distribution: Floats | None, settings: Settings
) -> BehaviorChecks:
    """`distribution` is its logged probability of each candidate, NaN where that is not given."""
    return BehaviorChecks(
        propensities=propensities,
        explores=_explores(problem, propensities, settings.gate.min_exploration),
        propensity_excess=_propensity_excess(
            problem, propensities, settings.seed, settings.gate.propensity_tolerance
        ),
        never_taken=_never_taken(problem, propensities, distribution),
    )


def summarize_weights(rows: Rows) -> WeightSummary:
    def ratios(chunk: Sample) -> Floats:
        assert chunk.weights is not None
        return chunk.trajectories.sum_by_episode(chunk.weights.step_ratio)

    episodes, shares = rows.episodes, rows.final_shares
    positive, logged_shares = shares > 0, episodes.sample_weight / len(episodes)
    log10 = np.log10(shares[positive] / logged_shares[positive]).clip(-4)
    edges = np.linspace(min(log10.min(initial=0), -1), max(log10.max(initial=0), 1), 26)
    final = np.exp(rows.final_log_weight.clip(max=_MAX_LOG_WEIGHT))
    mean_ratio = rows.by_episode(ratios) / episodes.lengths
    return WeightSummary(
        mean=intervals.mean(final, episodes.sample_weight),
        mean_ratio=intervals.mean(mean_ratio, episodes.sample_weight * episodes.lengths),
        largest_share=float(shares.max()),
        top_percent_share=float(np.sort(shares)[-max(len(shares) // 100, 1) :].sum()),
        histogram=Histogram(
            log10_edges=edges.tolist(),
            episodes=np.histogram(log10, edges, weights=logged_shares[positive])[0].tolist(),
            weight=np.histogram(log10, edges, weights=shares[positive])[0].tolist(),
            zero=float(logged_shares[~positive].sum()),
        ),
    )


def unsupported_share(problem: Problem, target: Target, never_taken: Bools) -> float:
    """The probability that the policy picks such an action somewhere along a logged episode."""
    layout = problem.trajectories
    by_row = (target.matrix @ never_taken.astype(np.float64))[problem.rows]
    avoids = 1 - (by_row * layout.cumulative_discount).clip(0, 1)
    always = np.multiply.reduceat(avoids, layout.first)
    return float(np.average(1 - always, weights=layout.sample_weight))


def bootstrapped_share(sample: Sample) -> float:
    """The share of the value that the model supplies after truncation, in absolute terms."""
    layout = sample.trajectories
    if sample.bootstrap is None:
        return 0.0
    weight = sample.weights.normalized if sample.weights else layout.row_weight
    observed = np.abs(layout.returns(weight * sample.reward)).sum()
    reach = (weight * layout.cumulative_discount)[layout.last]
    bootstrapped = np.abs(reach * sample.bootstrap.value).sum()
    return float(bootstrapped / (bootstrapped + observed)) if bootstrapped else 0.0


def modeled_bootstrapped_share(sample: Sample) -> float:
    """The same by the value model alone, for a policy that no logged episode follows to its end."""
    if sample.bootstrap is None:
        return 0.0
    before, after = abs(sample.bootstrap.value_before), abs(sample.bootstrap.value_after)
    return after / (before + after) if after else 0.0


def most_visited_edge(problem: Problem, weight: Floats, history: Floats | None, gate: Gate) -> Edge:
    """The numeric feature in whose outermost logged values these marginal weights lie most.

    A policy that crowds there would mostly go further, into states that the logs never reach.
    """
    episodes, rows, layout = problem.episodes, problem.rows, problem.trajectories
    features = zip(episodes.schema.state_features, episodes.states.T, strict=True)
    columns: list[tuple[str | None, Floats]]
    columns = [(each.name, column) for each, column in features if each.is_amount]
    if history is not None:
        columns += [(None, column) for column in history.T]
    weight = weight * layout.row_weight
    found = Edge(None, 0.0)
    for name, column in columns:
        values = column[rows]
        known = values[np.isfinite(values)]
        if len(known) == 0:
            continue
        low, high = np.quantile(known, [gate.edge_quantile, 1 - gate.edge_quantile])
        for extreme, outermost in ((known.min(), values < low), (known.max(), values > high)):
            share = float(weight @ outermost / (weight.sum() or 1.0))
            # Nothing lies beyond a value at which many episodes stop, such as a capacity or a flag.
            is_bound = (
                len(np.unique(layout.episode[values == extreme])) >= gate.min_episodes_at_bound
            )
            if share > found.share and not is_bound:
                found = Edge(name, share)
    return found


def drifts_until_truncation(problem: Problem, gate: Gate) -> bool:
    """Whether a feature, such as an age, is still on the move when the episodes are truncated."""
    layout, truncated = problem.trajectories, problem.truncated
    last = problem.rows[layout.last[truncated]]
    middle = last - layout.lengths[truncated] // 2
    features = problem.features[:, : problem.state_width]
    change = (features[last] - features[middle]).mean(axis=0)
    return bool((np.abs(change) > gate.max_feature_drift * features.std(axis=0)).any())


def action_shift(problem: Problem, target: Target, seed: int) -> list[Shift]:
    """What the behavior policy did in the scored rows, beside what the target would do there."""
    episodes, rows, schema = problem.episodes, problem.rows, problem.episodes.schema
    weight = problem.row_weight[rows] / problem.row_weight[rows].sum()
    if isinstance(target.distribution, SquashedNormal):
        assert episodes.action_values is not None
        taken, mass = episodes.action_values[rows], weight
        candidates = target.distribution.sample(np.random.default_rng(seed))[rows]
    else:
        assert episodes.choices is not None
        candidates, mass = episodes.choices.candidates, weight @ target.matrix[rows]
        taken = candidates[problem.logged_action[rows]]
    if problem.named_actions:
        logged = np.bincount(taken, weight, len(schema.actions))
        policy = np.bincount(candidates, mass, len(schema.actions))
        shown = np.argsort(-np.maximum(logged, policy), kind="stable")[:_MAX_SHIFTS]
        return [Shift(name=schema.actions[a], logged=logged[a], policy=policy[a]) for a in shown]
    shifts = []
    for feature, before, after in zip(schema.action_features, taken.T, candidates.T, strict=True):
        has_before, has_after = np.isfinite(before), np.isfinite(after) & (mass > 0)
        if feature.is_amount and has_before.any() and has_after.any():
            logged_mean = np.average(before[has_before], weights=weight[has_before])
            policy_mean = np.average(after[has_after], weights=mass[has_after])
            shifts.append(Shift(name=feature.name, logged=logged_mean, policy=policy_mean))
    return shifts[:_MAX_SHIFTS]


def _never_taken(
    problem: Problem, propensities: Propensities, distribution: Floats | None
) -> Bools:
    episodes, state = problem.episodes, problem.candidate_state
    never = np.zeros(len(state), dtype=bool)
    if episodes.choices is None:
        return never
    if distribution is not None:
        duplicates = problem.duplicates
        never |= (duplicates.sum_copies(distribution) if duplicates else distribution) == 0
    if propensities.source == "logged":
        deterministic = np.zeros(len(episodes.states), dtype=bool)
        deterministic[: episodes.rows] = episodes.propensity >= 1
        never |= deterministic[state]
    if problem.named_actions:
        actions, names = problem.choices.candidates, episodes.schema.actions
        taken = np.bincount(actions[problem.logged_action], minlength=len(names)) > 0
        if problem.survey:
            taken |= np.isin(names, list(problem.survey.actions_taken))
        never |= ~taken[actions]
        if propensities.source == "logged":
            never |= _left_no_probability(problem)
    never[problem.logged_action] = False
    return never


def _left_no_probability(problem: Problem) -> Bools:
    """[C]: in that very state the logs show other actions, whose propensities add up to 1."""
    episodes, actions = problem.episodes, len(problem.episodes.schema.actions)
    state = np.unique(episodes.observation_keys, return_inverse=True)[1]
    pairs = state[problem.candidate_state] * actions + problem.choices.candidates
    taken, first_row, pair_of_row = np.unique(
        pairs[problem.logged_action], return_index=True, return_inverse=True
    )
    propensity = episodes.propensity
    total = np.bincount(taken // actions, propensity[first_row], len(state))
    differs = np.abs(propensity - propensity[first_row][pair_of_row]) > 1e-6
    varies = np.bincount(state[: episodes.rows], differs, len(state)) > 0
    exhausted: Bools = ((np.abs(total - 1) < 1e-6) & ~varies)[state[problem.candidate_state]]
    exhausted[exhausted] = ~np.isin(pairs[exhausted], taken)
    return exhausted


def _explores(problem: Problem, propensities: Propensities, least: float) -> bool:
    """False for a behavior policy that is all but deterministic where it has a choice."""
    if problem.episodes.choices is None and propensities.source == "none":
        return not _continuous_action_is_predictable(problem, least / 2)
    if propensities.source != "estimated" or propensities.values is None:
        return True
    free = problem.candidate_count[problem.rows] > 1
    weight = problem.trajectories.row_weight[free]
    return not free.any() or bool(
        np.average(propensities.values[free] > 0.5, weights=weight) < 1 - least
    )


def _continuous_action_is_predictable(problem: Problem, unexplained: float) -> bool:
    """Whether the state explains all but this share of the action's variance on held-out rows."""
    rows = np.arange(0, problem.episodes.rows, 1 + problem.episodes.rows // _MAX_FIT_ROWS)
    if len(rows) < 100:
        return False
    states = problem.features[rows]
    actions = problem.choices.candidates[problem.logged_action[rows]]
    trees = ExtraTreesRegressor(10, random_state=0).fit(states[::2], actions[::2].squeeze())
    errors = trees.predict(states[1::2]) - actions[1::2].squeeze()
    return bool(np.mean(errors**2) <= unexplained * actions.var(axis=0).mean() + 1e-9)


def _propensity_excess(
    problem: Problem, propensities: Propensities, seed: int, tolerance: float
) -> float | None:
    """By how much the logged propensities understate the actions' frequencies, if beyond chance.

    For any distribution q, the mean of q(action) / propensity is at most 1. With q fitted to the
    actions of other units, it exceeds 1 just when the propensities are not those of the actions.
    """
    folds = problem.folds(2)
    if propensities.source != "logged" or problem.episodes.choices is None or not folds:
        return None
    assert propensities.values is not None
    labels = problem.choices.candidates if problem.named_actions else _positions(problem, seed)
    fitted = np.empty(len(problem.rows))
    for fold in folds:
        fit_rows = fold.fit_rows[:: 1 + len(fold.fit_rows) // _MAX_FIT_ROWS]
        taken = labels[problem.logged_action[fit_rows]]
        leaf_size = max(20 * len(np.unique(taken)), 100)
        if len(fit_rows) < leaf_size:
            return None
        tree = DecisionTreeClassifier(
            min_samples_leaf=leaf_size, max_leaf_nodes=64, random_state=seed
        )
        tree.fit(problem.features[fit_rows], taken, problem.fit_weight(fit_rows))
        frequency = np.full((tree.tree_.node_count, labels.max() + 1), 1e-9)
        frequency[:, tree.classes_] += tree.tree_.value[:, 0]
        leaves = tree.apply(problem.features[fold.rows])
        candidates, offsets = take_groups(problem.choices.offsets, fold.rows)
        of_candidates = frequency[leaves.repeat(np.diff(offsets)), labels[candidates]]
        of_logged = frequency[leaves, labels[problem.logged_action[fold.rows]]]
        fitted[fold.row_index] = of_logged / np.add.reduceat(of_candidates, offsets[:-1])
    ratio = row_mean(problem.trajectories, fitted / propensities.values.clip(1e-30))
    if ratio.value > 1 and intervals.excludes(ratio, problem.unit, 1.0, margin=tolerance):
        return ratio.value - 1
    return None


def _positions(problem: Problem, seed: int) -> Ints:
    """[C]: each candidate's position in its state, in an order that was fixed before the choice."""
    offsets, state, taken = problem.choices.offsets, problem.candidate_state, problem.logged_action
    positions: Ints = np.arange(len(state)) - offsets[state]
    always_first = not positions[taken].any()
    always_last = (taken == offsets[state[taken] + 1] - 1).all()
    if not (always_first or always_last or problem.duplicates):
        return positions
    # Some systems list the action taken first, or last, and merging duplicates can hide that they
    # do. Sorting by the features gives an order that the choice did not affect.
    ties = np.random.default_rng(seed).random(len(state))
    by_features: Ints = np.empty_like(positions)
    by_features[np.lexsort((ties, *problem.choices.candidates.T[::-1], state))] = positions
    return by_features

"""What a policy does in the logged states: the features that drive it, and a tree that imitates it.

Both come from decision trees fitted to the policy's own probabilities. So they need no rewards, and
serve alike for a bundle, a function and a column of the logs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from reagent_lite.arrays import Bools, Floats, Ints, owners_of, take_groups
from reagent_lite.bundle.exploration import SquashedNormal
from reagent_lite.cpe.problem import Problem, Target
from reagent_lite.cpe.report import Driver, Explanation, TreeNode
from reagent_lite.data.schema import Feature

_MAX_EXAMPLES = 15_000
_MAX_CELLS = 1_000_000  # examples times features, which a tree's time grows with
_MIN_DECISIONS = 30
_MAX_ACTIONS = 16  # a tree's time also grows with its outputs, so it names only the commonest
_LEAVES = 8
_MIN_IMPORTANCE = 0.01
_MAX_DRIVERS = 10
_SHOWN_CATEGORIES = 5


@dataclass(frozen=True)
class _Task:
    """The policy as a regression. An example is a decision, or one candidate of a decision."""

    features: Sequence[Feature]
    inputs: Floats
    targets: Floats
    decision: Ints
    """Each example's index among the sampled rows."""
    describe: Callable[[Floats], str]
    """What a leaf with these mean targets does."""
    match: Callable[[Floats], Floats] | None
    """From predicted targets, whether each decision is the policy's. None if it is continuous."""


def explain(problem: Problem, target: Target, seed: int) -> Explanation:
    """The trees are fitted on some episodes and judged on others."""
    agreement = None
    if not isinstance(target.distribution, SquashedNormal):
        of_logged = target.matrix[problem.rows, problem.logged_action[problem.rows]]
        agreement = float(np.average(of_logged, weights=problem.row_weight[problem.rows]))

    rng = np.random.default_rng(seed)
    rows = _sample_rows(problem, rng)
    # A third of the episodes order the categories, a third grow the trees, and a third judge them.
    episodes, episode = np.unique(problem.episodes.episode_of_row[rows], return_inverse=True)
    part = rng.permutation(len(episodes))[episode] % 3
    if len(rows) < _MIN_DECISIONS or len(episodes) < 3:
        return Explanation(agreement=agreement)
    task = _task(problem, target, rows)
    if not task.features:
        return Explanation(agreement=agreement)
    weight = problem.row_weight[rows][task.decision]
    ordering, held_out = part[task.decision] == 0, part[task.decision] == 2
    inputs, categories = _order_categories(task, ordering)
    fitting = ~held_out & ~ordering if categories else ~held_out

    def fit(**limits: float) -> DecisionTreeRegressor:
        tree = DecisionTreeRegressor(random_state=seed, **limits)
        return tree.fit(inputs[fitting], task.targets[fitting], weight[fitting])

    # Exploration shrinks the targets' variance, so a split's gain is measured against it.
    variance = float(task.targets.var(axis=0).mean())
    small = fit(max_leaf_nodes=_LEAVES, min_impurity_decrease=0.005 * variance + 1e-12)
    deep = fit(min_samples_leaf=3, min_impurity_decrease=1e-4 * variance + 1e-12)
    predicted = small.predict(inputs).reshape(task.targets.shape)
    if task.match is None:
        fidelity = _explained(task.targets[held_out], predicted[held_out], weight[held_out])
    else:
        judged = part == 2
        matches = task.match(predicted)[judged]
        fidelity = float(np.average(matches, weights=problem.row_weight[rows][judged]))
    return Explanation(
        agreement=agreement,
        drivers=_drivers(deep, task, inputs[held_out], held_out, weight[held_out], rng),
        tree=_node(small, 0, task, inputs[fitting], categories, len(inputs[fitting])),
        fidelity=fidelity,
    )


def shortest_threshold(values: Floats, threshold: float, tolerance: float) -> float:
    """The threshold with the fewest digits that leaves all but this share on the same side."""
    below = values <= threshold
    for digits in range(1, 17):
        rounded = float(f"{threshold:.{digits}g}")
        changed = np.mean((values <= rounded) != below)
        if changed <= tolerance * min(1, 10 * below.mean(), 10 * (1 - below.mean())):
            return rounded + 0.0  # not -0
    return threshold


def _sample_rows(problem: Problem, rng: np.random.Generator) -> Ints:
    schema = problem.episodes.schema
    width = len(schema.state_features) + len(schema.action_features)
    count = min(_MAX_EXAMPLES, _MAX_CELLS // max(width, 1))
    if problem.episodes.choices is not None and not problem.named_actions:
        count = int(4 * count / max(problem.candidate_count[problem.rows].mean(), 4))
    count = min(max(count, 10 * _MIN_DECISIONS), len(problem.rows))
    return np.sort(rng.choice(problem.rows, count, replace=False))


def _task(problem: Problem, target: Target, rows: Ints) -> _Task:
    if isinstance(target.distribution, SquashedNormal):
        return _continuous_task(problem, target.distribution, rows)
    choices = problem.episodes.choices
    assert choices is not None
    if problem.named_actions:
        return _discrete_task(problem, target, rows)
    schema, (taken, offsets) = problem.episodes.schema, take_groups(choices.offsets, rows)
    decision, starts = owners_of(offsets), offsets[:-1]
    probability = np.asarray(target.matrix[rows[decision], taken])
    is_best = _is_largest(probability, offsets)

    def match(predicted: Floats) -> Floats:
        picked = _is_largest(predicted[:, 0], offsets)  # among several, it would pick at random
        return np.add.reduceat(picked * is_best, starts) / np.add.reduceat(picked, starts)

    candidate_features = [
        each.model_copy(update={"name": f"candidate.{each.name}"})
        for each in schema.action_features
    ]
    return _Task(
        features=[*schema.state_features, *candidate_features],
        inputs=np.hstack([problem.episodes.states[rows[decision]], choices.candidates[taken]]),
        targets=probability[:, None],
        decision=decision,
        describe=lambda mean: f"take the candidate {mean[0]:.0%} of the time",
        match=match,
    )


def _discrete_task(problem: Problem, target: Target, rows: Ints) -> _Task:
    schema, candidates = problem.episodes.schema, problem.choices.candidates
    entries = target.matrix[rows].tocoo()
    mass = np.bincount(candidates[entries.col], entries.data, len(schema.actions))
    actions = np.argsort(-mass, kind="stable")[: min(_MAX_ACTIONS, np.count_nonzero(mass))]
    # The last column takes the actions that have none of their own.
    column_of = np.full(len(schema.actions), len(actions))
    column_of[actions] = np.arange(len(actions))
    probabilities = np.zeros((len(rows), len(actions) + 1))
    probabilities[entries.row, column_of[candidates[entries.col]]] = entries.data
    probabilities = probabilities[:, :-1]
    largest = target.matrix[rows].max(axis=1).toarray().ravel()

    taken, offsets = take_groups(problem.choices.offsets, rows)
    possible = np.zeros((len(rows), len(actions) + 1))
    possible[owners_of(offsets), column_of[candidates[taken]]] = 1
    masked = np.flatnonzero(possible[:, :-1].min(axis=0) == 0)
    masks = [Feature(name=f"{schema.actions[actions[each]]} is possible") for each in masked]

    def describe(mean: Floats) -> str:
        return schema.actions[int(actions[mean.argmax()])]

    def match(predicted: Floats) -> Floats:
        of_picked = probabilities[np.arange(len(rows)), predicted.argmax(axis=1)]
        return np.asarray(np.isclose(of_picked, largest), dtype=np.float64)

    inputs = np.hstack([problem.episodes.states[rows], possible[:, masked]])
    features = [*schema.state_features, *masks]
    return _Task(features, inputs, probabilities, np.arange(len(rows)), describe, match)


def _continuous_task(problem: Problem, density: SquashedNormal, rows: Ints) -> _Task:
    schema = problem.episodes.schema

    def describe(mean: Floats) -> str:
        values = density.low + (mean + 1) / 2 * (density.high - density.low)
        pairs = zip(schema.action_features, values, strict=True)
        return ", ".join(f"{feature.name} = {value:.3g}" for feature, value in pairs)

    inputs, targets = problem.episodes.states[rows], np.tanh(density.mean[rows])
    return _Task(schema.state_features, inputs, targets, np.arange(len(rows)), describe, None)


def _is_largest(values: Floats, offsets: Ints) -> Floats:
    largest = np.maximum.reduceat(values, offsets[:-1])[owners_of(offsets)]
    return np.isclose(values, largest).astype(np.float64)


def _order_categories(task: _Task, ordering: Bools) -> tuple[Floats, dict[int, list[str]]]:
    """The inputs with each category as its rank by what the policy does there, and the names.

    One split can then divide many categories. The order comes from other examples than the trees
    see, or a category with thousands of values would seem to explain everything.
    """
    inputs, names = task.inputs.clip(-1e30, 1e30), {}  # trees work in float32
    centered = task.targets[ordering] - task.targets[ordering].mean(axis=0)
    along = centered @ np.linalg.eigh(centered.T @ centered)[1][:, -1]
    for index, feature in enumerate(task.features):
        if feature.part == "id":  # a split on one slot of a list would mean nothing to a reader
            inputs[:, index] = 0
        elif feature.categories is not None:
            known = [*feature.categories, "(other)", "(missing)"]
            code = np.nan_to_num(inputs[:, index], nan=len(known) - 1).astype(np.int64)
            present, code = np.unique(code, return_inverse=True)
            counts = np.bincount(code[ordering], minlength=len(present))
            order = np.argsort(np.bincount(code[ordering], along, len(present)) / (counts + 1))
            inputs[:, index] = np.argsort(order)[code]
            names[index] = [known[each] for each in present[order]]
    return inputs, names


def _explained(targets: Floats, predicted: Floats, weight: Floats) -> float:
    """R squared, over all the outputs. Constant targets are fully explained by their constant."""
    error = weight @ ((targets - predicted.reshape(targets.shape)) ** 2).sum(axis=1)
    total = weight @ ((targets - np.average(targets, axis=0, weights=weight)) ** 2).sum(axis=1)
    return float(1 - error / total) if total > 1e-12 * weight.sum() else 1.0


def _drivers(
    tree: DecisionTreeRegressor,
    task: _Task,
    inputs: Floats,
    held_out: Bools,
    weight: Floats,
    rng: np.random.Generator,
) -> list[Driver]:
    """Permutation importance (Breiman 2001), as shares of the total."""
    targets, losses = task.targets[held_out], {}
    explained = _explained(targets, tree.predict(inputs), weight)
    for index in np.argsort(-tree.feature_importances_)[: 2 * _MAX_DRIVERS]:
        if tree.feature_importances_[index] > 0:
            shuffled = inputs.copy()
            shuffled[:, index] = rng.permutation(inputs[:, index])
            loss = explained - _explained(targets, tree.predict(shuffled), weight)
            losses[task.features[index].name] = max(loss, 0.0)
    if explained <= 0.1:  # the policy uses something else, and any share would be noise
        return []
    total = sum(losses.values()) or 1.0
    ranked = sorted(losses, key=losses.__getitem__, reverse=True)[:_MAX_DRIVERS]
    drivers = [Driver(feature=name, importance=losses[name] / total) for name in ranked]
    return [each for each in drivers if each.importance >= _MIN_IMPORTANCE]


def _node(
    model: DecisionTreeRegressor,
    number: int,
    task: _Task,
    inputs: Floats,
    categories: dict[int, list[str]],
    examples: int,
) -> TreeNode:
    """The tree below one node, which these inputs reach. A split that changes no action goes."""
    tree, share = model.tree_, len(inputs) / examples
    if tree.children_left[number] < 0:
        return TreeNode(share=share, action=task.describe(tree.value[number, :, 0]))
    index, threshold = int(tree.feature[number]), float(tree.threshold[number])
    column, name = inputs[:, index], task.features[index].name
    missing, missing_is_low = np.isnan(column), bool(tree.missing_go_to_left[number])
    is_low = np.where(missing, missing_is_low, column.astype(np.float32) <= threshold)
    low, high = (
        _node(model, child[number], task, inputs[side], categories, examples)
        for child, side in ((tree.children_left, is_low), (tree.children_right, ~is_low))
    )
    if low.action is not None and low.action == high.action:
        return TreeNode(share=share, action=low.action)

    def split(condition: str, yes: TreeNode, no: TreeNode) -> TreeNode:
        return TreeNode(share=share, condition=condition, yes=yes, no=no)

    if index in categories:
        below, above = (_by_frequency(column[s], categories[index]) for s in (is_low, ~is_low))
        if len(below) <= len(above):
            return split(f"{name} is {_one_of(below)}", low, high)
        return split(f"{name} is {_one_of(above)}", high, low)
    if np.isinf(threshold):
        return split(f"{name} is missing", high, low)
    if name.endswith(" is possible") and task.features[index].kind is None:
        return split(name, high, low)
    condition = f"{name} <= {shortest_threshold(column[~missing], threshold, 0.002):.15g}"
    if missing.any() and missing_is_low:
        condition += " or is missing"
    return split(condition, low, high)


def _by_frequency(ranks: Floats, names: list[str]) -> list[str]:
    values, counts = np.unique(ranks.astype(np.int64), return_counts=True)
    return [names[each] for each in values[np.argsort(-counts, kind="stable")]]


def _one_of(names: list[str]) -> str:
    if len(names) > _SHOWN_CATEGORIES:
        shown = ", ".join(names[: _SHOWN_CATEGORIES - 1])
        return f"{shown} or one of {len(names) - _SHOWN_CATEGORIES + 1:,} others"
    *first, last = names
    return f"{', '.join(first)} or {last}" if first else last

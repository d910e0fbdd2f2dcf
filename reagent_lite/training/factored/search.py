"""Forward selection of the thresholds and interactions with which an effect varies.

Each candidate term gets a score test against what the terms so far leave unexplained. The best is
added for as long as it passes, with Bonferroni's correction for all that were tried.
"""

from typing import NamedTuple

import torch
from scipy.special import ndtri
from torch import Tensor

from reagent_lite.training.factored.moments import Contrast, Moments, Rows, regression_rows
from reagent_lite.training.factored.network import PARTS, FactoredNetwork
from reagent_lite.training.factored.terms import ramps
from reagent_lite.training.transitions import TransitionTable

_LEVEL = 0.02  # the chance that a part gets a term which is only noise
_CELLS = 150_000  # rows times action terms that the search works on
_MAX_VALUES = 20_000_000  # of the features that it holds
_MAX_FEATURES, _MAX_INTERACTING = 300, 40
_KNOTS = (0.1, 0.25, 0.4, 0.6, 0.75, 0.9)  # quantiles
_GENTLE, _STEEP = 0.4, 4.0  # slopes, for a feature whose deviation is 1
_SHAPES = 1 + len(_KNOTS)  # of each feature: a line, and a step at each knot


class _Sample(NamedTuple):
    """Rows of the direct regression. Those that say little of any effect are down-sampled."""

    modifiers: Tensor
    terms: Tensor
    contrast: Tensor
    """[N, action terms]"""
    residual: Tensor
    """[N, parts], of the regressions on the terms."""
    weight: Tensor
    """[N, parts]"""


class _Factors(NamedTuple):
    """The arguments of `ramps`. Factor 0 is a constant, and `_SHAPES` for each feature follow."""

    column: Tensor
    slope: Tensor
    intercept: Tensor


def choose_products(network: FactoredNetwork, table: TransitionTable) -> None:
    """Fill `network.products`, whose scales must be zero."""
    sample = _sample(network, table)
    if len(sample.residual) < 2:
        return
    factors = _factors(sample.modifiers, network.modifier_importance())
    values = ramps(sample.modifiers, *factors)
    if values.shape[1] == 1:
        return
    search = _Search(sample, values)
    products = network.products
    for slot in range(products.size):
        pair = search.next_pair()
        if pair is None:
            return
        for name, of_factors in factors._asdict().items():
            products.get_buffer(name)[[slot, products.size + slot]] = of_factors[list(pair)]
        term = values[:, pair[0]] * values[:, pair[1]]
        products.center[slot], products.scale[slot] = term.mean(), 1 / term.std()


def _sample(network: FactoredNetwork, table: TransitionTable) -> _Sample:
    most_rows = _MAX_VALUES // (PARTS + network.feature_width)
    chosen = torch.randperm(len(table), device=table.reward.device)[:most_rows]
    moments, chunks = Moments(network), []
    for rows, contrast, _ in regression_rows(network, table, chosen):
        moments.add(rows, contrast)
        chunks.append((*rows, *contrast))
    columns = [torch.cat(each) for each in zip(*chunks, strict=True)]
    rows, contrast = Rows(*columns[: len(Rows._fields)]), Contrast(*columns[len(Rows._fields) :])

    leverage = contrast.weight * contrast.size
    wanted = min(_CELLS / network.model.terms, len(leverage))
    probability = wanted * leverage / leverage.sum().clamp(min=1e-12)
    spare = (wanted - probability.clamp(max=1).sum()) / (probability < 1).sum().clamp(min=1)
    probability = (probability + spare * (leverage > 0)).clamp(max=1)
    kept = torch.rand_like(probability) < probability
    terms, signed = rows.terms[kept], contrast.terms[kept]

    residuals = []
    for part in range(PARTS if network.is_sequential else 1):
        fit = _ridge(moments.gram[part], moments.cross[part]).float()
        explained = (terms @ fit[:-2].view(terms.shape[1], -1) * signed).sum(1)
        explained += fit[-2] * contrast.behavior[kept] + fit[-1] * contrast.predicted[kept, part]
        residuals.append(rows.residual[kept, part] - explained)
    weight = rows.weight[kept, : len(residuals)] / probability[kept, None]
    return _Sample(rows.modifiers[kept], terms, signed, torch.stack(residuals, dim=1), weight)


def _factors(modifiers: Tensor, importance: Tensor) -> _Factors:
    deviation = modifiers.std(0)
    priority = torch.where((importance > 0) & (deviation > 1e-5), importance * deviation, -1)
    column = priority.argsort(descending=True, stable=True)[:_MAX_FEATURES]
    column = column[priority[column] >= 0]
    values = modifiers[:, column]
    quantiles = values.sort(0).values[[int(share * len(values)) for share in _KNOTS]]
    centers = torch.cat([values.mean(0, keepdim=True), quantiles]).T
    slope = modifiers.new_tensor([_GENTLE] + [_STEEP] * len(_KNOTS)) / deviation[column, None]
    zero = modifiers.new_zeros(1)
    return _Factors(
        torch.cat([zero.long(), column.repeat_interleave(_SHAPES)]),
        torch.cat([zero, slope.flatten()]),
        torch.cat([zero + 1, (-slope * centers).flatten()]),
    )


class _Search:
    def __init__(self, sample: _Sample, values: Tensor) -> None:
        """`values` is [N, factors]."""
        self._values, self._contrast, self._weight = values, sample.contrast, sample.weight
        self._terms, self._residual = sample.terms, sample.residual.clone()
        self._leverage = sample.contrast.square().sum(1) * sample.weight[:, 0]
        lines = values[:, 1::_SHAPES][:, :_MAX_INTERACTING]
        self._lines = lines - lines.mean(0)
        self._singles = self._unexplained(values)
        tests = (values.shape[1] + lines.shape[1] ** 2 / 2) * sample.contrast.shape[1]
        self._threshold = -ndtri(_LEVEL / 2 / tests)
        self._open_parts = list(range(sample.residual.shape[1]))

    def next_pair(self) -> tuple[int, int] | None:
        """The factors of the next term, or None if no term passes. The parts take turns."""
        while self._open_parts:
            part = self._open_parts.pop(0)
            pairs = [(0, index) for index in range(self._values.shape[1])]
            products = self._shapes_of(*self._best_interaction(part))
            first, second = (self._values[:, list(each)] for each in zip(*products, strict=True))
            candidates = torch.cat([self._singles, self._unexplained(first * second)], dim=1)
            statistic, best = self._statistics(candidates, part).max(0)
            if statistic > self._threshold:
                self._add(candidates[:, best, None])
                self._open_parts.append(part)
                return [*pairs, *products][best]
        return None

    def _best_interaction(self, part: int) -> tuple[int, int]:
        """The two features whose lines have the most telling product, for any action."""
        lines, squares = self._lines, self._lines.square()
        best = lines.new_zeros(lines.shape[1], lines.shape[1])
        scores, own, usual = self._scores(part)
        for score, variance in zip(scores.T, (own + usual).T, strict=True):
            error = ((squares * variance[:, None]).T @ squares).sqrt().clamp(min=1e-20)
            best = best.maximum(((lines * score[:, None]).T @ lines).abs() / error)
        return divmod(int(best.triu(1).argmax()), len(best))

    def _shapes_of(self, first: int, second: int) -> list[tuple[int, int]]:
        return [
            (1 + first * _SHAPES + one, 1 + second * _SHAPES + other)
            for one in range(_SHAPES)
            for other in range(_SHAPES)
        ]

    def _scores(self, part: int) -> tuple[Tensor, Tensor, Tensor]:
        """[N, action terms] each: a row's share of a constant term's score, and of its variance.

        The variance is given twice: by the row's own residual, and by the usual one.
        """
        weight, residual = self._weight[:, part, None], self._residual[:, part, None]
        sampling = self._weight[:, :1]  # the reward's rows have no other weight
        noise = (self._leverage @ (weight / sampling * residual.square())) / self._leverage.sum()
        score = weight * residual * self._contrast
        return score, score.square(), noise * weight * sampling * self._contrast.square()

    def _statistics(self, candidates: Tensor, part: int) -> Tensor:
        """[candidates]: the score test's z, for the action whose effect varies most surely."""
        score, own, usual = self._scores(part)
        squares = candidates.square().T
        # With rare events, a few rows can make either variance far too small.
        error = (squares @ own).maximum(squares @ usual).sqrt().clamp(min=1e-20)
        is_new = squares.mean(1) > 1e-4
        return ((candidates.T @ score).abs() / error).amax(1) * is_new

    def _unexplained(self, candidates: Tensor) -> Tensor:
        """What is left of these terms after a regression on the terms so far."""
        return candidates - _fitted(self._terms, candidates, self._leverage)

    def _add(self, term: Tensor) -> None:
        self._terms = torch.cat([self._terms, term], dim=1)
        self._singles = self._singles - _fitted(term, self._singles, self._leverage)
        for part, weight in enumerate(self._weight.T):
            residual = self._residual[:, part, None]
            residual -= _fitted(term * self._contrast, residual, weight)


def _fitted(design: Tensor, targets: Tensor, weight: Tensor) -> Tensor:
    """The fitted values of weighted least squares."""
    weighted = (design * weight[:, None]).T
    return design @ _ridge(weighted @ design, weighted @ targets).float()


def _ridge(gram: Tensor, cross: Tensor) -> Tensor:
    """The coefficients, with enough of a penalty for terms that are collinear or always zero."""
    gram = gram.double()
    solution: Tensor = torch.linalg.solve(
        gram + (1e-3 * gram.diagonal() + 1e-12).diag(), cross.double()
    )
    return solution

"""Bayesian linear regression with a horseshoe prior (Carvalho, Polson and Scott 2010).

The prior shrinks a coefficient almost to zero unless the data stand against that, and then leaves
it almost whole. The Gibbs sampler is that of Makalic and Schmidt (2016).
"""

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular

from reagent_lite.arrays import Bools, Floats

_BURN_IN = 32
_THINNING = 2


def sample_posterior(
    precision: Floats,
    score: Floats,
    *,
    prior_scale: Floats,
    sparse: Bools,
    pooled: Bools,
    draws: int,
    rng: np.random.Generator,
) -> Floats:
    """Draw coefficients w, whose log-likelihood is `score @ w - w @ precision @ w / 2`.

    Args:
        precision: [D, D]
        score: [D]
        prior_scale: [D], the size that each coefficient is expected to have.
        sparse: [D], those with a horseshoe prior. The others have a normal one.
        pooled: [D], those whose scale has a common factor, which is learned from them all.
        draws: How many to draw.
        rng: The source of randomness.

    Returns:
        [1 + draws, D]: the posterior mean, then the draws, which are centered on it.
    """
    size = len(score)
    local_variance, common_scale = np.ones(size), 0.3
    means, samples = [], []
    for _ in range(_BURN_IN + _THINNING * draws):
        scale = prior_scale * np.where(pooled, common_scale, 1.0)
        deviation = scale * np.sqrt(local_variance)
        # In units of the prior's deviation the matrix stays well conditioned, however small it is.
        matrix = deviation[:, None] * precision * deviation + np.eye(size)
        factor = cholesky(matrix, check_finite=False)
        mean = deviation * cho_solve((factor, False), deviation * score, check_finite=False)
        noise = solve_triangular(factor, rng.standard_normal(size), check_finite=False)
        sample = mean + deviation * noise
        means.append(mean)
        samples.append(sample)

        auxiliary = (1 + 1 / local_variance) / rng.exponential(size=size)
        drawn = (1 / auxiliary + (sample / scale) ** 2 / 2) / rng.exponential(size=size)
        local_variance = np.where(sparse, drawn.clip(max=1e8), 1.0)

        # The common factor is drawn as the slope of the pooled coefficients' joint prediction,
        # with a standard normal prior. Drawn from their sizes, it would take far longer to mix.
        direction = np.where(pooled, sample / common_scale, 0.0)
        pull = precision @ direction
        certainty = direction @ pull + 1
        slope = (direction @ score - pull @ np.where(pooled, 0.0, sample)) / certainty
        common_scale = max(abs(float(slope + rng.standard_normal() / np.sqrt(certainty))), 1e-3)

    mean = np.mean(means[_BURN_IN:], axis=0)
    kept = np.array(samples[_BURN_IN::_THINNING])
    return np.vstack([mean, mean + kept - kept.mean(axis=0)])

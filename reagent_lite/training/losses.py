"""Bellman targets and losses, as pure functions of tensors.

B is the batch size, K the number of actions, A the size of a continuous action, N the number of
atoms or quantiles, and M the number of critics. Every loss has one value for each row, since the
trainer weights the rows.
"""

import torch
from torch import Tensor
from torch.nn import functional

_QUANTILE_HUBER_WIDTH = 0.1  # in units of the returns' standard deviation
_TANH_SATURATION = 2.5  # tanh(2.5) is 0.987


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """The Bellman target: `reward + discount * next_value`.

    Args:
        reward: [B], the discounted sum over the n-step window.
        discount: [B], gamma to the power of the window's length; 0 if the episode ended.
        next_value: [B, N] or [N]. N is 1 for a mean, and more for quantiles or atoms.

    Returns:
        [B, N]
    """
    return torch.addcmul(reward[:, None], discount[:, None], next_value)


def squared_error(q_values: Tensor, target: Tensor) -> Tensor:
    """The squared TD error (Mnih et al. 2015), averaged over the critics.

    Huber's loss would pull the values toward the median, and so ignore rare rewards.

    Args:
        q_values: [B, M]
        target: [B, 1]

    Returns:
        [B]
    """
    return functional.mse_loss(q_values, target.expand_as(q_values), reduction="none").mean(1)


def categorical_projection(atoms: Tensor, probabilities: Tensor, low: float, high: float) -> Tensor:
    """Project a distribution onto C51's support (Bellemare, Dabney and Munos 2017, algorithm 1).

    Each atom's probability is split between its two neighbors, which preserves the mean.

    Args:
        atoms: [B, N], the returns that the distribution takes.
        probabilities: [B, N], their probabilities.
        low: The first of the support's N evenly spaced returns.
        high: The last of them.

    Returns:
        [B, N], the probabilities on the support.
    """
    last = atoms.shape[1] - 1
    spacing = (high - low) / last
    position = ((atoms - low) / spacing).clamp(0, last)
    below = position.floor().clamp(max=last - 1)
    upper_share = probabilities * (position - below)
    index = below.long().clamp(0, last - 1)  # a NaN must reach the loss, not index out of range
    projected = torch.zeros_like(probabilities).scatter_add_(1, index, probabilities - upper_share)
    return projected.scatter_add_(1, index + 1, upper_share)


def categorical_loss(logits: Tensor, target: Tensor) -> Tensor:
    """C51's cross-entropy (Bellemare, Dabney and Munos 2017).

    Args:
        logits: [B, N]
        target: [B, N], probabilities.

    Returns:
        [B]
    """
    return -(target * logits.log_softmax(-1)).sum(-1)


def quantile_loss(quantiles: Tensor, target: Tensor, fractions: Tensor) -> Tensor:
    """The quantile Huber loss of QR-DQN and IQN (Dabney et al. 2018), plus a squared error.

    The second term compares the means, and is not in the papers. A few quantiles miss a reward
    that comes once in a hundred rows, and the policy acts on their mean.

    Args:
        quantiles: [B, N], the predicted returns.
        target: [B, N'], samples of the target distribution.
        fractions: [N] or [B, N], the levels of the quantiles, between 0 and 1.

    Returns:
        [B]
    """
    predicted, sampled = torch.broadcast_tensors(quantiles[:, :, None], target[:, None, :])
    asymmetry = (fractions[..., None] - (sampled < predicted).float()).abs()
    huber = functional.smooth_l1_loss(
        predicted, sampled, reduction="none", beta=_QUANTILE_HUBER_WIDTH
    )
    pinball: Tensor = (asymmetry * huber).mean((1, 2))
    return pinball + (quantiles.mean(1) - target.mean(1)).square()


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    """IQL's asymmetric squared error (Kostrikov, Nair and Levine 2022).

    Args:
        error: [B], the target minus the prediction.
        expectile: The weight of a positive error. A negative one has the rest.

    Returns:
        [B]
    """
    return torch.where(error > 0, expectile, 1 - expectile) * error.square()


def imitation_loss(logits: Tensor, action: Tensor) -> Tensor:
    """The negative log-likelihood of the logged action, for BCQ (Fujimoto et al. 2019) and cloning.

    Args:
        logits: [B, K]; -inf for a masked action.
        action: [B], the index of the logged action.

    Returns:
        [B]
    """
    return functional.cross_entropy(logits, action, reduction="none")


def cql_penalty(q_values: Tensor, action: Tensor) -> Tensor:
    """CQL's `logsumexp(Q) - Q(logged action)` (Kumar et al. 2020), which is a cross-entropy.

    Args:
        q_values: [B, K]; -inf for a masked action.
        action: [B], the index of the logged action.

    Returns:
        [B]
    """
    return functional.cross_entropy(q_values, action, reduction="none")


def sampled_cql_penalty(logged_q: Tensor, sampled_q: Tensor) -> Tensor:
    """CQL's penalty for continuous actions (Kumar et al. 2020), averaged over the critics.

    The logged action is included in the logsumexp, which keeps the penalty positive.

    Args:
        logged_q: [B, M], the values of the logged action.
        sampled_q: [samples, B, M], the values of other actions.

    Returns:
        [B]
    """
    return (torch.cat([logged_q[None], sampled_q]).logsumexp(0) - logged_q).mean(1)


def behavior_cloning_loss(action: Tensor, logged_action: Tensor) -> Tensor:
    """The regularizer of TD3+BC (Fujimoto and Gu 2021): the mean squared distance.

    Args:
        action: [B, A], the actor's.
        logged_action: [B, A]

    Returns:
        [B]
    """
    return (action - logged_action).square().mean(1)


def saturation_penalty(pre_tanh: Tensor) -> Tensor:
    """Keeps an actor out of tanh's flat tails, where neither gradients nor noise move the action.

    Args:
        pre_tanh: [B, A], the actor's output.

    Returns:
        [B]
    """
    return (pre_tanh.abs() - _TANH_SATURATION).relu().square().mean(1)


def temperature_loss(log_temperature: Tensor, log_density: Tensor, target_entropy: float) -> Tensor:
    """Raises SAC's temperature while the entropy is below its target (Haarnoja et al. 2018).

    Args:
        log_temperature: A scalar.
        log_density: [B], of the actions that the actor sampled. It gets no gradient.
        target_entropy: In nats.

    Returns:
        [B]
    """
    return -log_temperature * (log_density.detach() + target_entropy)


def generalized_advantage(td_errors: Tensor, decay: Tensor) -> Tensor:
    """GAE (Schulman et al. 2016): `advantage[t] = td_errors[t] + decay[t] * advantage[t + 1]`.

    Each pass doubles the number of steps that are summed, so long rollouts need few passes.

    Args:
        td_errors: [T], in the order of time.
        decay: [T], the discount times lambda; 0 where the next row does not continue the episode.

    Returns:
        [T]
    """
    advantage, reach = td_errors, 1
    while reach < len(advantage):
        advantage = advantage + decay * functional.pad(advantage[reach:], (0, reach))
        decay = decay * functional.pad(decay[reach:], (0, reach))
        reach *= 2
    return advantage


def clipped_surrogate_loss(log_ratio: Tensor, advantage: Tensor, clip_range: float) -> Tensor:
    """PPO's objective, negated (Schulman et al. 2017, equation 7).

    Args:
        log_ratio: [B], of the action's probability now to that under the policy that took it.
        advantage: [B]
        clip_range: How far from 1 the ratio may move before moving it further gains nothing.

    Returns:
        [B]
    """
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - clip_range, 1 + clip_range)
    return -torch.minimum(ratio * advantage, clipped * advantage)

"""Catching a learner that has gone wrong, before it can be exported."""

import math
from typing import Any, NamedTuple

import torch

from reagent_lite.training.experience import Experience
from reagent_lite.training.scale import ValueScale
from reagent_lite.training.updater import Updater

_PROBE_ROWS = 1024


class Health(NamedTuple):
    loss: float
    mean_value: float
    problem: str | None


@torch.no_grad()
def examine(updater: Updater, data: Experience, scale: ValueScale) -> Health:
    """The loss since the last look, and the policy's values in the user's units, on all ranks."""
    rows = torch.arange(0, len(data), max(1, len(data) // _PROBE_ROWS), device=data.source.device)
    values = updater.learner.values(data, rows).double().cpu() * scale.spread + scale.offset
    total, blocks = updater.losses.tolist()
    updater.losses.zero_()
    loss = total / max(blocks, 1)
    own = Health(loss, float(values.mean()), _problem(loss, values, scale))
    everyone = updater.team.gather(own)
    return Health(
        sum(health.loss for health in everyone) / len(everyone),
        sum(health.mean_value for health in everyone) / len(everyone),
        next((health.problem for health in everyone if health.problem), None),
    )


def _problem(loss: float, values: Any, scale: ValueScale) -> str | None:
    if not (math.isfinite(loss) and values.isfinite().all()):
        return "its loss or its Q-values stopped being finite. Lower training.learning_rate"
    low, high = scale.feasible
    # A sound fit overshoots a little, and by more in a few outlying states.
    slack = 0.1 * (high - low) + 0.5 * scale.spread
    for value in values.quantile(values.new_tensor([0.95, 0.05])).tolist():
        if not low - slack <= value <= high + slack:
            return (
                f"its Q-values reached {value:.4g}, but the rewards allow only {low:.4g} to "
                f"{high:.4g}. It is bootstrapping from actions or states that the logs do not "
                "cover. Try training.safeguard=cql, a greater training.n_step, a lower gamma or "
                "a lower training.learning_rate"
            )
    return None

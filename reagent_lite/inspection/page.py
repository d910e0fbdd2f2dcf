"""An inspection as a self-contained HTML page with plots."""

from typing import TYPE_CHECKING

import numpy as np

from reagent_lite.pages import render
from reagent_lite.pages.plotting import ACCENT, COLORS, MUTED, inline, new_plot

if TYPE_CHECKING:
    from reagent_lite.inspection.findings import Inspection

_MAX_LINES = 16
_OUTCOMES = {
    "reward": "Immediate reward",
    "ending": "Ending",
    "next_reward": "Next reward",
    "later_rewards": "Next 10 rewards",
    "next_state": "Change of state",
}

Line = tuple[str, float, float, float, str]
"""A label, a value, its interval and its color."""


def render_page(inspection: "Inspection") -> str:
    features = sorted(
        inspection.features.items(),
        key=lambda pair: (-max(pair[1].importance, pair[1].action_sensitivity), pair[0]),
    )
    shown = features[:_MAX_LINES]
    effects = [
        (_OUTCOMES[name], each.value, each.low, each.high, ACCENT if each.found else MUTED)
        for name, each in inspection.effects.items()
    ]
    importance, sensitivity = [], []
    for name, each in shown:
        color = ACCENT if each.importance_low > 1e-3 else MUTED
        if each.leaks:
            color = COLORS[1]
        importance.append((name, each.importance, each.importance_low, each.importance_high, color))
        interval = each.action_sensitivity_low, each.action_sensitivity_high
        color = ACCENT if each.moved else MUTED
        sensitivity.append((name, each.action_sensitivity, *interval, color))
    if "next_state" not in inspection.fit:
        sensitivity = []
    return render(
        "inspect.html",
        inspection=inspection,
        features=features,
        shown=len(shown),
        outcomes=_OUTCOMES,
        effects=_intervals(effects, "share of variance that the action explains"),
        importance=_intervals(importance, "importance"),
        sensitivity=_intervals(sensitivity, "sensitivity to the action"),
        actions=_actions(inspection),
    )


def _intervals(lines: list[Line], label: str) -> str | None:
    if not lines:
        return None
    axes = new_plot(0.75 + 0.26 * len(lines))
    for position, (_, value, low, high, color) in enumerate(lines):
        axes.plot([low, high], [position, position], color=color, linewidth=2)
        axes.plot(value, position, "o", color=color, markersize=5, clip_on=False)
    # A log scale, since effects that matter run from 0.1% to 100% of the variance.
    axes.set_xscale("symlog", linthresh=1e-3, linscale=0.6)
    axes.set_xticks([0, 1e-3, 1e-2, 1e-1, 1], ["0", "0.1%", "1%", "10%", "100%"])
    axes.set_yticks(range(len(lines)), [_short(line[0]) for line in lines])
    right = 1.3 * max(1, *(line[3] for line in lines))
    axes.set(xlim=(-1e-4, right), ylim=(len(lines) - 0.5, -0.5), xlabel=label)
    axes.grid(axis="x", color="#e2e6eb")
    return inline(axes)


def _actions(inspection: "Inspection") -> str | None:
    uses = inspection.actions
    if len(uses) > _MAX_LINES:
        uses = sorted(uses, key=lambda use: -use.taken)
        uses = uses[: _MAX_LINES // 2] + uses[-_MAX_LINES // 2 :]
    if not uses:
        return None
    axes, positions = new_plot(0.9 + 0.26 * len(uses)), np.arange(len(uses))
    colors = [COLORS[1] if use.rare else ACCENT for use in uses]
    axes.barh(positions, [use.taken for use in uses], height=0.6, color=colors)
    axes.plot([use.if_uniform for use in uses], positions, "|", color="black", markersize=14)
    axes.set_yticks(positions, [_short(use.action) for use in uses])
    axes.set(ylim=(len(uses) - 0.5, -0.5), xlabel="rows")
    axes.locator_params(axis="x", nbins=5)
    return inline(axes)


def _short(name: str) -> str:
    """Both ends of a long name, without the characters that an image cannot hold."""
    name = "".join(char if char.isprintable() else " " for char in name)
    return name if len(name) <= 22 else f"{name[:11]}…{name[-10:]}"

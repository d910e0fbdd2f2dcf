"""The plots of a live report, each as the address of an inline image."""

import numpy as np

from reagent_lite.cpe.plots import Row, forest_plot, shortened
from reagent_lite.cpe.report import Interval
from reagent_lite.monitoring.report import Drift, LiveReport, Prediction
from reagent_lite.pages.plotting import ACCENT, COLORS, INK, MUTED, inline, new_plot

_ZERO = Interval(value=0, low=0, high=0)
_MAX_BARS = 20


def stages(report: LiveReport) -> str:
    """The lift of the whole test, and at each share alone."""
    assert report.lift is not None
    rows = [Row("whole test", report.lift, ACCENT)]
    if len(report.stages) > 1:
        rows += [Row(f"at {each.share:g}", each.lift, INK) for each in report.stages if each.lift]
    return inline(forest_plot(rows, _ZERO, "lift in the reward of a unit"))


def prediction(predicted: Prediction) -> str:
    rows = [Row("predicted", predicted.lift, INK, hollow=predicted.caveat is not None)]
    if predicted.live:
        rows.append(Row("live", predicted.live, ACCENT))
    return inline(forest_plot(rows, _ZERO, "lift in the return of an episode"))


def distances(report: LiveReport) -> str:
    """Those that have drifted, and then the farthest of the others."""
    measured = [(name, each) for name, each in report.drift.items() if each.distance is not None]
    measured.sort(key=lambda pair: (not pair[1].drifted, -(pair[1].distance or 0.0)))
    shown = measured[:_MAX_BARS]
    axes = new_plot(0.26 * len(shown) + 0.8)
    lengths = [each.distance or 0.0 for _, each in shown]
    colors = [COLORS[1] if each.drifted else MUTED for _, each in shown]
    axes.barh(range(len(shown)), lengths, color=colors)
    axes.set_yticks(range(len(shown)), [shortened(name) for name, _ in shown])
    axes.set(xlim=(0, max(0.2, 1.05 * max(lengths))), xlabel="distance from the training logs")
    axes.invert_yaxis()
    return inline(axes)


def distribution(drift: Drift) -> str:
    axes, y = new_plot(0.24 * len(drift.bins) + 1.0), np.arange(len(drift.bins))
    axes.barh(y - 0.2, drift.training, height=0.4, color=MUTED, label="training")
    axes.barh(y + 0.2, drift.live, height=0.4, color=COLORS[1], label="live")
    axes.set_yticks(y, [shortened(label) for label in drift.bins])
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.invert_yaxis()
    axes.legend(frameon=False, ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
    return inline(axes)

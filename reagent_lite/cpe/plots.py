"""The plots of `report.html`, each as the address of an inline image."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from reagent_lite.cpe.report import (
    Comparison,
    Histogram,
    Interval,
    OverTime,
    Report,
    TradeOff,
    TrainingSummary,
)
from reagent_lite.pages.plotting import ACCENT, COLORS, INK, MUTED, inline, new_plot

_MAX_LABEL = 24


def intervals(report: Report) -> str:
    """Each estimate against the logged value."""
    headline = report.headline.estimator if report.headline else None
    rows = [Row("logged", report.logged, INK)]
    if report.baseline and report.baseline.name != "logged":
        rows.append(Row("baseline", report.baseline, INK))
    for name, each in report.estimates.items():
        if each:
            color = ACCENT if name == headline else MUTED
            rows.append(Row(name.upper(), each, color, hollow=name in report.caveats))
    return inline(forest_plot(rows, report.logged, "return of an episode"))


def lifts(comparison: Comparison) -> str:
    """Each candidate's lift against zero."""
    rows = []
    for name, report in comparison.candidates.items():
        if report.lift and report.headline:
            label = shortened(name, _MAX_LABEL)
            color = ACCENT if name == comparison.best else INK
            rows.append(Row(label, report.lift, color, report.headline.estimator in report.caveats))
    return inline(forest_plot(rows, Interval(value=0, low=0, high=0), "lift over the baseline"))


def segments(report: Report) -> str:
    """Each segment's lift against the overall one, in colors that alternate by feature."""
    assert report.lift is not None
    features = list(dict.fromkeys(each.feature for each in report.segments))
    rows = [
        Row(
            f"{shortened(each.feature, 12)}: {shortened(each.value, 16)}",
            each.lift,
            (ACCENT, INK)[features.index(each.feature) % 2],
        )
        for each in report.segments
        if each.lift
    ]
    axes = forest_plot(rows, report.lift, "lift over the baseline")
    axes.axvline(0, color=MUTED, linewidth=0.8)
    return inline(axes)


def shortened(label: str, length: int = _MAX_LABEL) -> str:
    return label if len(label) <= length else f"{label[: length - 1]}…"


class Row(NamedTuple):
    label: str
    interval: Interval
    color: str
    hollow: bool = False


def forest_plot(rows: list[Row], reference: Interval, quantity: str) -> Axes:
    """An arrow points to what lies beyond the axis."""
    # One wild estimate among the muted ones must not squeeze the others into a point.
    main = [reference, *(row.interval for row in rows if row.color != MUTED)]
    every = [reference, *(row.interval for row in rows)]
    low, high = min(each.low for each in main), max(each.high for each in main)
    span = high - low or abs(high) or 1.0
    low = max(min(each.low for each in every), low - 1.5 * span) - 0.06 * span
    high = min(max(each.high for each in every), high + 1.5 * span) + 0.06 * span

    axes = new_plot(0.36 * len(rows) + 0.7)
    axes.axvspan(reference.low, reference.high, color=INK, alpha=0.08, linewidth=0)
    axes.axvline(reference.value, color=INK, linewidth=0.8, linestyle="--")
    for y, (_, each, color, hollow) in enumerate(rows):
        axes.plot(np.clip([each.low, each.high], low, high), [y, y], color=color, linewidth=2.2)
        face = "white" if hollow else color
        axes.plot(each.value, y, "o", color=color, markerfacecolor=face, markersize=7)
        for beyond, edge, arrow in ((each.low < low, low, "<"), (each.high > high, high, ">")):
            if beyond:
                axes.plot(edge, y, arrow, color=color, clip_on=False)
    axes.set_yticks(range(len(rows)), [row.label for row in rows])
    axes.set(xlim=(low, high), ylim=(len(rows) - 0.4, -0.6), xlabel=quantity)
    axes.locator_params(axis="x", nbins=5)
    return axes


def over_time(series: OverTime, overall: Interval) -> str:
    """Each period's lift against zero, and against the lift over all the logs."""
    axes = new_plot(2.6)
    axes.axhspan(overall.low, overall.high, color=ACCENT, alpha=0.1, linewidth=0)
    axes.axhline(0, color=INK, linewidth=0.8, linestyle="--")
    for x, period in enumerate(series.periods):
        axes.plot([x, x], [period.lift.low, period.lift.high], color=ACCENT, linewidth=2.2)
    axes.plot([each.lift.value for each in series.periods], "o-", color=ACCENT, linewidth=0.8)
    starts = [series.label(each.start) for each in series.periods]
    axes.set_xticks(range(len(starts)), starts, rotation=25, ha="right", fontsize=8)
    axes.set(xlabel="start of the period", ylabel="lift")
    return inline(axes)


def trade_off(name: str, curve: list[TradeOff], limit: float) -> str:
    """The return against the metric, each with the interval of its gain over the chosen policy."""
    axes = new_plot(2.8)
    points = [(p.per_decision, p.gain, p.chosen) for p in curve if p.gain]
    axes.plot([x for x, _, _ in points], [gain.value for _, gain, _ in points], color=MUTED)
    for x, gain, is_chosen in points:
        axes.plot([x, x], [gain.low, gain.high], color=MUTED, linewidth=2.2)
        color, label = (ACCENT, "chosen") if is_chosen else (MUTED, None)
        axes.plot(x, gain.value, "o", markersize=7, color=color, label=label)
    axes.axvline(limit, color=INK, linewidth=0.8, linestyle="--", label="limit")
    axes.set(xlabel=f"{shortened(name)} per decision", ylabel="gain in return")
    axes.legend(frameon=False)
    return inline(axes)


def weights(histogram: Histogram) -> str:
    axes, edges = new_plot(2.6), 10 ** np.array(histogram.log10_edges)
    axes.stairs(histogram.episodes, edges, fill=True, color=MUTED, alpha=0.5, label="of episodes")
    axes.stairs(histogram.weight, edges, color=ACCENT, linewidth=1.8, label="of total weight")
    axes.set(xscale="log", xlabel="importance weight over the mean weight", ylabel="share")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.legend(frameon=False)
    return inline(axes)


def curves(training: TrainingSummary) -> dict[str, str]:
    """A plot for each quantity, with a line for each recipe."""
    plots = {}
    for quantity in dict.fromkeys(name for each in training.curves.values() for name in each):
        axes = new_plot(2.4)
        for number, (recipe, series) in enumerate(training.curves.items()):
            if points := series.get(quantity):
                color, marker = COLORS[number % len(COLORS)], "o" if len(points) < 12 else ""
                axes.plot(*zip(*points, strict=True), color=color, marker=marker, label=recipe)
        if axes.lines:
            axes.set_xlabel("updates")
            axes.legend(frameon=False)
            plots[quantity] = inline(axes)
    return plots

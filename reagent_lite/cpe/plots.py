"""The plots of `report.html`, each as the address of an inline image."""

import numpy as np

from reagent_lite.cpe.report import Histogram, Report, TrainingSummary
from reagent_lite.pages.plotting import ACCENT, COLOURS, INK, MUTED, inline, new_plot


def intervals(report: Report) -> str:
    """Each estimate against the logged value. An arrow points to what lies beyond the axis."""
    shown = {name: each for name, each in report.estimates.items() if each}
    leader = report.headline.estimator if report.headline else None
    baseline = report.baseline if report.baseline and report.baseline.name != "logged" else None
    rows = {"logged": report.logged, **({"baseline": baseline} if baseline else {}), **shown}
    # One wild estimate must not squeeze the others into a point.
    core = [each for name, each in rows.items() if name not in shown or name == leader]
    low, high = min(each.low for each in core), max(each.high for each in core)
    span = high - low or abs(high) or 1.0
    low = max(min(each.low for each in rows.values()), low - 1.5 * span) - 0.06 * span
    high = min(max(each.high for each in rows.values()), high + 1.5 * span) + 0.06 * span

    axes = new_plot(0.36 * len(rows) + 0.7)
    axes.axvspan(report.logged.low, report.logged.high, color=INK, alpha=0.08, linewidth=0)
    axes.axvline(report.logged.value, color=INK, linewidth=0.8, linestyle="--")
    for place, (name, each) in enumerate(rows.items()):
        colour = ACCENT if name == leader else MUTED if name in shown else INK
        axes.plot(
            np.clip([each.low, each.high], low, high), [place] * 2, color=colour, linewidth=2.2
        )
        face = "white" if name in report.caveats else colour
        axes.plot(each.value, place, "o", color=colour, markerfacecolor=face, markersize=7)
        for beyond, edge, arrow in ((each.low < low, low, "<"), (each.high > high, high, ">")):
            if beyond:
                axes.plot(edge, place, arrow, color=colour, clip_on=False)
    axes.set_yticks(range(len(rows)), [name.upper() if name in shown else name for name in rows])
    axes.set(xlim=(low, high), ylim=(len(rows) - 0.4, -0.6), xlabel="return of an episode")
    axes.locator_params(axis="x", nbins=5)
    return inline(axes)


def weights(histogram: Histogram) -> str:
    axes, edges = new_plot(2.6), 10 ** np.array(histogram.log10_edges)
    axes.stairs(histogram.episodes, edges, fill=True, color=MUTED, alpha=0.5, label="of episodes")
    axes.stairs(histogram.weight, edges, color=ACCENT, linewidth=1.8, label="of total weight")
    axes.set(
        xscale="log", xlabel="weight over the mean (the first bar holds all below)", ylabel="share"
    )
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
                colour, marker = COLOURS[number % len(COLOURS)], "o" if len(points) < 12 else ""
                axes.plot(*zip(*points, strict=True), color=colour, marker=marker, label=recipe)
        if axes.lines:
            axes.set_xlabel("updates")
            axes.legend(frameon=False)
            plots[quantity] = inline(axes)
    return plots

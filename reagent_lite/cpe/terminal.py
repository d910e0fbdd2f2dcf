"""A report as the command line prints it."""

from rich.table import Table

from reagent_lite.console import results
from reagent_lite.cpe.report import Comparison, Explanation, Interval, Report
from reagent_lite.pages import format_together


def print_report(report: Report) -> None:
    """Print the estimates, or the ranking of a comparison, with the verdict and its reasons."""
    source = report.diagnostics.propensities
    about = "no propensities" if source == "none" else f"{source} propensities"
    results.print(f"Return of {report.episodes:,} episodes, gamma {report.gamma:g}, {about}")
    if isinstance(report, Comparison):
        ranked = report.candidates.items()
        print_table("lift", report, [(n, e.lift, e.verdict, n == report.best) for n, e in ranked])
        for name, each in ranked:
            _print_explanation(name, each.explanation)
            print_verdict(name, each)
        print_next_step(f"next step for {report.best}", report)
        return
    headline = report.headline.estimator if report.headline else ""
    rows: list[_Row] = [("logged", report.logged, "", False)]
    if report.baseline and report.baseline.name != "logged":
        rows.append(("baseline", report.baseline, report.baseline.name, False))
    for name, interval in report.estimates.items():
        remarks = ["headline" if name == headline else None, report.caveats.get(name)]
        rows.append((name, interval, "; ".join(filter(None, remarks)), name == headline))
    rows.append(("lift", report.lift, report.caveats.get(headline, ""), True))
    if report.over_time and (recent := report.over_time[-1].recent):
        rows.append(("recent lift", recent.lift, f"the latest {recent.share:.0%}", False))
    print_table("value", report, rows)
    _print_metrics(report)
    _print_trade_offs(report)
    _print_explanation("The policy", report.explanation)
    print_verdict("verdict", report)
    print_next_step("next step", report)


_Row = tuple[str, Interval | None, str, bool]
"""A name, its interval, a remark, and whether the row is bold."""


def print_table(quantity: str, report: Report, rows: list[_Row]) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column(overflow="fold")
    for heading in (quantity, f"{100 * report.confidence:.4g}% interval"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column()
    for name, interval, remark, bold in rows:
        if interval is None:
            table.add_row(name, "none", "", remark)
        else:
            value, low, high = format_together(interval.value, interval.low, interval.high)
            table.add_row(name, value, f"{low} to {high}", remark, style="bold" if bold else "")
    results.print(table)


def _print_explanation(policy: str, explanation: Explanation | None) -> None:
    if explanation is None:
        return
    facts = []
    if explanation.agreement is not None:
        facts.append(f"agrees with the behavior policy on {explanation.agreement:.1%} of decisions")
    if explanation.drivers:
        shown = [f"{each.feature} ({each.importance:.0%})" for each in explanation.drivers[:3]]
        facts.append(f"is driven by {', '.join(shown)}")
    if facts:
        results.print(f"{policy} {', and '.join(facts)}.", soft_wrap=True)


def _print_metrics(report: Report) -> None:
    rows: list[_Row] = []
    for name, metric in report.metrics.items():
        if metric.per_decision and (baseline := metric.per_decision.baseline):
            remark = f"baseline {format_together(baseline.value, baseline.low, baseline.high)[0]}"
            if limited := report.constraints.get(name):
                remark = f"limit {limited.limit:g}, {limited.status}; {remark}"
                rows.append((name, limited.policy, remark, True))
            else:
                rows.append((name, metric.per_decision.policy, remark, False))
    if rows:
        print_table("per decision", report, rows)


def _print_trade_offs(report: Report) -> None:
    for name, curve in (report.training.trade_offs if report.training else {}).items():
        results.print(f"What other multipliers of {name} would return, on the validation episodes:")
        rows: list[_Row] = []
        for point in curve:
            remark = f"multiplier {point.multiplier:.3g}{', chosen' if point.chosen else ''}"
            rows.append((f"{point.per_decision:.3g} a decision", point.gain, remark, point.chosen))
        print_table("gain", report, rows)


def print_next_step(label: str, report: Report) -> None:
    if report.next_step:
        results.print(f"{label}: {report.next_step.code}", style="bold")
        results.print(report.next_step.text, soft_wrap=True)


def print_verdict(label: str, report: Report) -> None:
    color = {"ship": "green", "hold": "yellow", "reject": "red"}[report.verdict]
    results.print(f"{label}: {report.verdict}", style=f"bold {color}")
    for reason in report.reasons:
        results.print(f"- {reason.text}", soft_wrap=True)

"""Choosing the kind of transform that suits a feature, and fitting it.

Shapes are judged on a fixed number of quantiles, so that neither the number of rows nor a stray
value changes the choice.
"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from scipy import optimize, special

from reagent_lite.arrays import Floats, Ints
from reagent_lite.data.schema import Feature
from reagent_lite.errors import InputError
from reagent_lite.normalization.summary import Summary
from reagent_lite.normalization.transforms import Kind, Transform
from reagent_lite.settings.normalization import NormalizationSettings, Override

Role = Literal["whole_state", "only_code", "one_of_many"]
"""How likely it is, by the features beside it, that a whole number is the name of a state."""

_LEVELS = (np.arange(1000) + 0.5) / 1000
_KNOT_LEVELS = special.ndtr(np.linspace(-3, 3, 19))  # evenly spaced on a bell curve
_BY_HAND = "set in the settings"


def role_among(summaries: Sequence[Summary]) -> Role:
    varying = [summary for summary in summaries if summary.varies]
    if len(varying) <= 3 and all(summary.is_text or summary.is_whole for summary in varying):
        return "whole_state"
    codes = [s for s in varying if not s.is_text and s.is_whole and s.high - s.low > 1]
    return "only_code" if len(codes) == 1 else "one_of_many"


def choose(
    summary: Summary, role: Role, override: Override, settings: NormalizationSettings
) -> tuple[Feature, Transform]:
    if summary.is_text:
        feature, fitted = _text(summary, override, settings.max_categories)
    elif summary.low > summary.high:
        feature, fitted = Feature(name=summary.name), {"kind": "constant", "why": "has no values"}
    else:
        feature = Feature(name=summary.name, low=summary.low, high=summary.high)
        fitted = _number(summary, role, override, settings.max_categories)
    flag_missing = 0 < summary.missing < 1
    if override.kind == "dropped":
        fitted, flag_missing = {"kind": "dropped", "why": _BY_HAND}, False
    elif fitted["kind"] in ("constant", "dropped"):
        fitted["why"] += "; only its presence is used" if flag_missing else ", so it is not used"
    return feature, Transform(
        name=summary.name,
        missing=summary.missing,
        flag_missing=flag_missing,
        clip=settings.clip,
        **fitted,
    )


def _text(summary: Summary, override: Override, most: int) -> tuple[Feature, dict[str, Any]]:
    if override.kind not in (None, "enum", "dropped") or {override.low, override.high} != {None}:
        raise InputError(
            f"The feature {summary.name!r} is text, so its override can only be the kind `enum` "
            "or `dropped`. To read it as a number, set its type in logs.feature_types."
        )
    counts, total = summary.texts, summary.texts.total()
    kept = sorted(counts, key=lambda text: (-counts[text], text))
    if override.kind is None and (len(kept) > most or len(kept) > max(total / 2, 20)):
        # Too rare to learn from. Together they teach the network what an unseen value means.
        kept = [text for text in kept if counts[text] >= max(2, total / max(4 * most, 2000))]
    kept = sorted(kept[:most])
    feature = Feature(name=summary.name, categories=kept)
    if not summary.varies:
        return feature, {"kind": "constant", "why": "never changes" if kept else "has no values"}
    if not kept:
        return feature, {"kind": "dropped", "why": "no value is common, like an id"}
    why = "text: a flag for each value, and one for unseen values"
    if len(kept) < len(counts):
        why = f"text: flags for the {len(kept)} commonest of {len(counts)} values, one for the rest"
    return feature, {"kind": "category", "why": why, "values": list(range(len(kept) + 1))}


def _number(summary: Summary, role: Role, override: Override, most: int) -> dict[str, Any]:
    values = np.clip(summary.values, override.low, override.high)
    if not len(values) or values[0] == values[-1]:
        return {"kind": "constant", "why": "never changes"}
    distinct, counts = np.unique(values, return_counts=True)
    sketch = _quantiles(values, _LEVELS)
    if sketch[0] == sketch[-1]:
        sketch[[0, -1]] = distinct[[0, -1]]

    def fit(kind: Kind, why: str) -> tuple[dict[str, Any], bool]:
        fitted, curved = _CURVES.get(kind, _line)(sketch, distinct)
        if kind == "enum":
            fitted["values"] = np.sort(distinct[np.argsort(-counts, kind="stable")[:most]]).tolist()
        if kind == "binary":
            curved = distinct[[0, -1]]
        for end, bound in (("low", override.low), ("high", override.high)):
            if bound is not None:
                fitted[end] = (max if end == "low" else min)(bound, fitted.get(end, bound))
        center, scale = _center_and_scale(curved)
        fitted |= {"kind": kind, "why": why, "center": center, "scale": scale}
        return fitted, _is_tame((curved - center) / scale)

    in_unit_range = distinct[0] >= 0 and distinct[-1] <= 1
    if override.kind == "probability" and not in_unit_range:
        raise InputError(
            f"The feature {summary.name!r} runs from {summary.low:g} to {summary.high:g}, so it "
            "cannot have the kind `probability`. Choose another, or clip it with low and high."
        )
    if override.kind:
        return fit(override.kind, _BY_HAND)[0]
    if len(distinct) == 2:
        return fit("binary", "two values")[0]
    may_be_code = summary.is_whole and len(distinct) <= most
    if may_be_code and (why := _why_a_code(distinct, counts, len(values) / summary.runs, role)):
        return fit("enum", f"{len(distinct)} whole numbers{why}: flags, and the order")[0]
    tries: list[tuple[Kind, str]] = [("continuous", "evenly spread: standardized")]
    if in_unit_range:
        tries.append(("probability", "within [0, 1] and crowded at an end: logit"))
    tries.append(("boxcox", "a long right tail: a power transform"))
    for kind, reason in tries:
        fitted, tame = fit(kind, reason)
        if tame:
            return fitted
    return fit("quantile", "spikes or long tails that no power evens out: by rank")[0]


def _why_a_code(distinct: Floats, counts: Ints, repeats: float, role: Role) -> str | None:
    """Why these whole numbers may be names rather than amounts, if they may.

    `repeats` is how many of the counted rows it takes to make one independent draw.
    """
    span = distinct[-1] - distinct[0]
    far_out = counts[distinct > distinct[0] + span / 2].sum() / counts.sum()
    straggles = len(distinct) > 32 and len(distinct) < 0.7 * span and far_out < 0.02
    if straggles or counts.mean() < 4:
        return None
    if role == "whole_state":
        return " that make up the state"
    if len(counts) <= 6:
        return " only"
    # An amount's frequencies rise to one peak and thin out after it. Those of a code jump about.
    peak = int(counts.argmax())
    hill = np.concatenate(
        [
            optimize.isotonic_regression(counts[: peak + 1]).x[:-1],
            optimize.isotonic_regression(counts[peak:], increasing=False).x,
        ]
    )
    clump = max(2 * repeats - 1, 1)  # the rows of the draw that a row belongs to, on average
    by_chance = np.sqrt(hill * clump).sum()
    if np.abs(counts - hill).sum() > 0.15 * counts.sum() + by_chance:
        return ", uneven like codes"
    thins_out = hill[-1] < max(0.2 * counts.mean(), 3 * clump)
    if not thins_out and (role == "only_code" or len(counts) <= 32):
        return ", tailless like codes"
    return None


def _quantiles(ordered: Floats, levels: Floats) -> Floats:
    """Values that occur, and so the same however many times the rows are repeated."""
    return ordered[(levels * len(ordered)).astype(np.int64)]


def _center_and_scale(values: Floats) -> tuple[float, float]:
    span = values[-1] - values[0]
    if not span > 0:
        return float(values[0]), 1.0
    unit = (values - values[0]) / span  # safe for timestamps, and for scales whose squares vanish
    return float(values[0] + unit.mean() * span), float(unit.std() * span) or float(span)


def _is_tame(standard: Floats) -> bool:
    """Whether sorted, standardized values leave their bulk room: no tail is long and heavy."""
    low, lower, upper, high = _quantiles(standard, np.array([0.05, 0.25, 0.75, 0.95]))
    short_tails = np.abs(standard).max() < 5 and upper - lower > 0.25
    balanced = abs((standard**3).mean()) < 1.75 and high - low > 1.8
    return bool(short_tails or balanced)


# Each takes the sketch and the distinct values, and gives its parameters and the curved sketch.


def _line(sketch: Floats, distinct: Floats) -> tuple[dict[str, Any], Floats]:
    return {}, sketch


def _binary(sketch: Floats, distinct: Floats) -> tuple[dict[str, Any], Floats]:
    return {"low": distinct[0], "high": distinct[-1]}, sketch


def _logit(sketch: Floats, distinct: Floats) -> tuple[dict[str, Any], Floats]:
    # Exact zeros and ones land just beyond the most extreme value between them.
    inner = distinct[(distinct > 0) & (distinct < 1)]
    low = max(inner.min(initial=0.1) / 2, 1e-300)
    high = min((1 + inner.max(initial=0.9)) / 2, 1 - 1e-15)
    return {"low": low, "high": high}, special.logit(sketch.clip(low, high))


def _boxcox(sketch: Floats, distinct: Floats) -> tuple[dict[str, Any], Floats]:
    low = sketch[0]
    above = sketch[sketch > low] - low
    shift = max(above[len(above) // 10], above[-1] * 1e-100)
    shifted = 1 + (sketch - low) / shift
    log_mean = np.log(shifted).mean()

    def cost(power: float) -> float:
        """Minus the profile log-likelihood of Box and Cox (1964), a row."""
        return float(np.log(special.boxcox(shifted, power).std()) - power * log_mean)

    # A negative power would flatten the tail, so that many and very many look the same.
    power = optimize.minimize_scalar(cost, bounds=(0.01, 1), options={"xatol": 0.005}).x
    return {"low": low, "shift": shift, "power": power}, special.boxcox(shifted, power)


def _ranks(sketch: Floats, distinct: Floats) -> tuple[dict[str, Any], Floats]:
    knots = np.unique(_quantiles(sketch, _KNOT_LEVELS))
    if spare := len(_KNOT_LEVELS) - len(knots):
        # A spike took several knots. Spend them on the other values, out to the ends.
        places = np.linspace(0, len(distinct) - 1, spare + 1).astype(np.int64)
        knots = np.union1d(knots, distinct[places])
    fitted = {"low": knots[0], "high": knots[-1], "knots": knots.tolist()}
    return fitted, np.interp(sketch, knots, np.arange(len(knots)))


_CURVES = {"binary": _binary, "probability": _logit, "boxcox": _boxcox, "quantile": _ranks}

"""Choosing the kind of transform that suits a feature, and fitting it.

A distribution's shape is judged on a fixed number of its quantiles, so that neither the number of
rows nor one outlier changes the choice. docs/normalization.md lists the rules.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from scipy import optimize, special

from reagent_lite.arrays import Floats, Ints
from reagent_lite.data.schema import Feature
from reagent_lite.errors import InputError
from reagent_lite.normalization.summary import Summary
from reagent_lite.normalization.transforms import Kind, Transform
from reagent_lite.normalization.vocabulary import MAX_FLAGS, embedded_values, flagged_codes
from reagent_lite.settings.normalization import NormalizationSettings, Override

Context = Literal["tabular", "one_integer", "general"]
"""What the features are as a whole, which says how likely an integer one is to be categorical:
at most three, all discrete; others too, but only one of integers; or anything else."""

Fields = dict[str, Any]
"""Some of the fields of a `Transform`."""

_QUANTILE_LEVELS = (np.arange(1000) + 0.5) / 1000
_KNOT_LEVELS = special.ndtr(np.linspace(-3, 3, 19))  # evenly spaced normal scores
_OVERRIDDEN = "set in the settings"
_MIN_EMBEDDED_COUNT = 3  # of a rarer value, the other folds hardly ever have a row
_MIN_EMBEDDED_SHARE = 0.05  # of the rows, beyond those that one-hot columns would cover
_RECENT_EPOCH = 1.2e9, 2.2e9  # 2008 to 2039


def context_of(summaries: Sequence[Summary]) -> Context:
    varying = [summary for summary in summaries if summary.varies and not summary.derived]
    if len(varying) <= 3 and all(each.is_text or each.is_integer for each in varying):
        return "tabular"
    integers = [s for s in varying if not s.is_text and s.is_integer and s.high - s.low > 1]
    return "one_integer" if len(integers) == 1 else "general"


def choose_transform(
    summary: Summary, context: Context, override: Override, settings: NormalizationSettings
) -> tuple[Feature, Transform]:
    """A feature's entry in the schema, and its fitted transform."""
    if summary.is_text:
        feature, fields = _choose_for_text(summary, override, settings)
    elif not summary.has_numbers:
        feature, fields = Feature(name=summary.name), {"kind": "constant", "why": "has no values"}
    else:
        feature = Feature(name=summary.name, low=summary.low, high=summary.high)
        is_epoch = summary.derived is not None and summary.derived.part == "epoch"
        if is_epoch and override == Override():
            # Later requests hold later times, and a network must not extrapolate a trend to them.
            override = Override(low=summary.low, high=summary.high if summary.varies else None)
        fields = _choose_for_numbers(summary, context, override, settings.max_categories)
        is_recent = _RECENT_EPOCH[0] < summary.low < summary.high < _RECENT_EPOCH[1]
        if is_recent and not (is_epoch or override.kind):
            fields["why"] += f". If it is a time, set logs.feature_types.{summary.name}=time"
    if summary.derived:
        feature = summary.derived.model_copy(update={"low": feature.low, "high": feature.high})
    flag_missing = 0 < summary.missing < 1
    if override.kind == "dropped":
        fields, flag_missing = {"kind": "dropped", "why": _OVERRIDDEN}, False
    elif fields["kind"] in ("constant", "dropped"):
        fields["why"] += "; only its presence is used" if flag_missing else ", so it is not used"
    return feature, Transform(
        name=summary.name,
        missing=summary.missing,
        flag_missing=flag_missing,
        clip=settings.clip,
        **fields,
    )


def choose_for_list(
    length: Summary, overrides: Mapping[str, Override], settings: NormalizationSettings
) -> list[tuple[Feature, Transform]]:
    """The columns of a list of ids: its length, and the slots that are pooled into one vector."""
    assert length.derived is not None
    name = length.derived.logged_name
    of_list = overrides.get(name, Override())
    if of_list not in (Override(), Override(kind="embedding"), Override(kind="dropped")):
        raise InputError(
            f"The feature {name!r} is a list of ids, so its override can only be the kind "
            f"`embedding` or `dropped`. Its length goes by the name {length.name!r}."
        )
    is_dropped = of_list.kind == "dropped"
    of_length = overrides.get(length.name, of_list if is_dropped else Override())
    feature, transform = choose_transform(length, "general", of_length, settings)
    min_count = 1 if of_list.kind else _MIN_EMBEDDED_COUNT
    ids, shares = embedded_values(length.all_texts, min_count, settings.max_embedded)
    if not ids or is_dropped:
        return [(feature, transform)]
    slots = min(int(length.high), settings.max_list_length)
    columns = [(feature.model_copy(update={"ids": ids, "slots": slots}), transform)]
    for slot in range(slots):
        fields: Fields = {"kind": "pooled", "why": f"part of the embedding of {name}"}
        if slot == 0:
            fields = _embedding(shares, settings) | {"slots": slots, "missing": length.missing}
            fields["why"] = f"a list: the learned vectors of its last {slots} ids, pooled"
        of_slot = Feature(name=f"{name}[{slot}]", source=name, part="id")
        columns.append((of_slot, Transform(name=of_slot.name, **fields)))
    return columns


def _embedding(shares: Floats, settings: NormalizationSettings) -> Fields:
    return {
        "kind": "embedding",
        "why": f"text: a learned vector for each of {len(shares):,} values, and one for the rest",
        "values": flagged_codes(shares),
        "vocabulary": len(shares),
        "dimensions": settings.embedding_size,
    }


def _choose_for_text(
    summary: Summary, override: Override, settings: NormalizationSettings
) -> tuple[Feature, Fields]:
    is_clipped = override.low is not None or override.high is not None
    if override.kind not in (None, "enum", "embedding", "dropped") or is_clipped:
        raise InputError(
            f"The feature {summary.name!r} is text, so its override can only be the kind `enum`, "
            "`embedding` or `dropped`. To read it as a number, set its type in logs.feature_types."
        )
    counts, total = summary.texts, summary.texts.total()
    max_categories = settings.max_categories
    kept = sorted(counts, key=lambda text: (-counts[text], text))
    high_cardinality = len(kept) > max_categories or len(kept) > max(total / 2, 20)
    is_wide = len(kept) > max(max_categories, MAX_FLAGS)
    if high_cardinality and override.kind is None:
        # Rare values go to the out-of-vocabulary input, which also gives that input training data.
        min_count = max(2, total / max(4 * max_categories, 2000))
        kept = [text for text in kept if counts[text] >= min_count]
    kept = sorted(kept[:max_categories])
    if override.kind == "embedding" or (is_wide and override.kind is None):
        min_count = 1 if override.kind else _MIN_EMBEDDED_COUNT
        values, shares = embedded_values(summary.all_texts, min_count, settings.max_embedded)
        if values and (override.kind or shares[len(kept) :].sum() >= _MIN_EMBEDDED_SHARE):
            return Feature(name=summary.name, categories=values), _embedding(shares, settings)
    feature = Feature(name=summary.name, categories=kept)
    if not summary.varies:
        return feature, {"kind": "constant", "why": "never changes" if kept else "has no values"}
    if not kept:
        return feature, {"kind": "dropped", "why": "no value is common, like an id"}
    why = "text: a flag for each value, and one for unseen values"
    if len(kept) < len(counts):
        why = f"text: flags for the {len(kept)} commonest of {len(counts)} values, one for the rest"
    return feature, {"kind": "category", "why": why, "values": list(range(len(kept) + 1))}


def _choose_for_numbers(
    summary: Summary, context: Context, override: Override, max_categories: int
) -> Fields:
    if override.kind == "embedding":
        raise InputError(
            f"The feature {summary.name!r} holds numbers, and only text can have the kind "
            f"`embedding`. If they are ids, set logs.feature_types.{summary.name}=text."
        )
    values = np.clip(summary.values, override.low, override.high)
    if not len(values) or values[0] == values[-1]:
        return {"kind": "constant", "why": "never changes"}
    distinct, counts = np.unique(values, return_counts=True)
    quantiles = _quantiles(values, _QUANTILE_LEVELS)
    if quantiles[0] == quantiles[-1]:  # all but a few rows have one value
        quantiles[[0, -1]] = distinct[[0, -1]]

    def fit(kind: Kind, why: str) -> tuple[Fields, Floats]:
        """The transform's fields, and its output at the quantiles."""
        fields, transformed = _fit_curve(kind, quantiles, distinct)
        if kind == "enum":
            most_frequent = np.argsort(-counts, kind="stable")[:max_categories]
            fields["values"] = np.sort(distinct[most_frequent]).tolist()
        if override.low is not None:
            fields["low"] = max(override.low, fields.get("low", -np.inf))
        if override.high is not None:
            fields["high"] = min(override.high, fields.get("high", np.inf))
        center, scale = _mean_and_std(transformed)
        fields |= {"kind": kind, "why": why, "center": center, "scale": scale}
        return fields, (transformed - center) / scale

    in_unit_range = distinct[0] >= 0 and distinct[-1] <= 1
    if override.kind == "probability" and not in_unit_range:
        raise InputError(
            f"The feature {summary.name!r} runs from {summary.low:g} to {summary.high:g}, so it "
            "cannot have the kind `probability`. Choose another, or clip it with low and high."
        )
    if override.kind:
        return fit(override.kind, _OVERRIDDEN)[0]
    if summary.derived and summary.derived.part in ("hour", "weekday"):
        return fit("enum", f"a time's {summary.derived.part}: flags, and the order")[0]
    if len(distinct) == 2:
        return fit("binary", "two values")[0]
    if summary.is_integer and len(distinct) <= max_categories:
        why = _why_categorical(distinct, counts, len(values) / summary.runs, context)
        if why is not None:
            return fit("enum", f"{why}: flags, and the order")[0]
    options: list[tuple[Kind, str]] = [("continuous", "evenly spread: standardized")]
    if in_unit_range:
        options.append(("probability", "within [0, 1] and crowded at an end: logit"))
    options.append(("boxcox", "a long right tail: a power transform"))
    for kind, why in options:
        fields, standardized = fit(kind, why)
        if _has_light_tails(standardized):
            return fields
    return fit("quantile", "spikes or long tails that no power evens out: by rank")[0]


def _why_categorical(
    distinct: Floats, counts: Ints, run_length: float, context: Context
) -> str | None:
    """Why these integers may be category codes rather than amounts, or None if they are amounts.

    `run_length` is the mean number of sampled rows in a run of equal values. A value that is
    fixed for an episode is one independent draw, however many rows repeat it.
    """
    span = distinct[-1] - distinct[0]
    upper_half = counts[distinct > distinct[0] + span / 2].sum() / counts.sum()
    has_sparse_tail = 32 < len(distinct) < 0.7 * span and upper_half < 0.02
    if has_sparse_tail or counts.mean() < 4:
        return None
    integers = f"{len(distinct)} whole numbers"
    if context == "tabular":
        return f"{integers} that make up the state"
    if len(counts) <= 6:
        return f"{integers} only"
    # The histogram of an amount is unimodal, with a thin tail. That of codes has no such shape.
    mode = int(counts.argmax())
    rising = optimize.isotonic_regression(counts[: mode + 1]).x
    falling = optimize.isotonic_regression(counts[mode:], increasing=False).x
    unimodal = np.concatenate([rising[:-1], falling])
    design_effect = max(2 * run_length - 1, 1)  # how much geometric runs inflate a count's variance
    sampling_error = np.sqrt(unimodal * design_effect).sum()
    if np.abs(counts - unimodal).sum() > 0.15 * counts.sum() + sampling_error:
        return f"{integers}, uneven like codes"
    has_thin_tail = unimodal[-1] < max(0.2 * counts.mean(), 3 * design_effect)
    if not has_thin_tail and (context == "one_integer" or len(counts) <= 32):
        return f"{integers}, tailless like codes"
    return None


def _quantiles(ordered: Floats, levels: Floats) -> Floats:
    """Quantiles without interpolation, so that repeating the rows does not change them."""
    return ordered[(levels * len(ordered)).astype(np.int64)]


def _mean_and_std(ordered: Floats) -> tuple[float, float]:
    span = ordered[-1] - ordered[0]
    if not span > 0:
        return float(ordered[0]), 1.0
    # On [0, 1], timestamps keep their precision and the squares of tiny values do not underflow.
    unit = (ordered - ordered[0]) / span
    return float(ordered[0] + unit.mean() * span), float(unit.std() * span) or float(span)


def _has_light_tails(standardized: Floats) -> bool:
    """Whether sorted z-scores spread the bulk of the rows, rather than a tail squeezing it."""
    p5, p25, p75, p95 = _quantiles(standardized, np.array([0.05, 0.25, 0.75, 0.95]))
    short_tails = np.abs(standardized).max() < 5 and p75 - p25 > 0.25
    little_skew = abs((standardized**3).mean()) < 1.75 and p95 - p5 > 1.8
    return bool(short_tails or little_skew)


def _fit_curve(kind: Kind, quantiles: Floats, distinct: Floats) -> tuple[Fields, Floats]:
    """The parameters of a kind's curve, and the transformed values by which to standardize it."""
    match kind:
        case "binary":
            return {"low": distinct[0], "high": distinct[-1]}, distinct[[0, -1]]
        case "probability":
            return _fit_logit(quantiles, distinct)
        case "boxcox":
            return _fit_boxcox(quantiles)
        case "quantile":
            return _fit_knots(quantiles, distinct)
        case _:
            return {}, quantiles


def _fit_logit(quantiles: Floats, distinct: Floats) -> tuple[Fields, Floats]:
    # Exact zeros and ones are clipped to just beyond the most extreme value between them.
    inner = distinct[(distinct > 0) & (distinct < 1)]
    low = max(inner.min(initial=0.1) / 2, 1e-300)
    high = min((1 + inner.max(initial=0.9)) / 2, 1 - 1e-15)
    return {"low": low, "high": high}, special.logit(quantiles.clip(low, high))


def _fit_boxcox(quantiles: Floats) -> tuple[Fields, Floats]:
    low = quantiles[0]
    above = quantiles[quantiles > low] - low
    shift = max(above[len(above) // 10], above[-1] * 1e-100)
    shifted = 1 + (quantiles - low) / shift
    log_mean = np.log(shifted).mean()

    def negative_log_likelihood(power: float) -> float:
        """The profile likelihood of Box and Cox (1964), per row."""
        return float(np.log(special.boxcox(shifted, power).std()) - power * log_mean)

    # A negative power would flatten the tail, so that large and very large values look the same.
    power = optimize.minimize_scalar(
        negative_log_likelihood, bounds=(0.01, 1), options={"xatol": 0.005}
    ).x
    return {"low": low, "shift": shift, "power": power}, special.boxcox(shifted, power)


def _fit_knots(quantiles: Floats, distinct: Floats) -> tuple[Fields, Floats]:
    knots = np.unique(_quantiles(quantiles, _KNOT_LEVELS))
    unused = len(_KNOT_LEVELS) - len(knots)
    if unused:
        # Several knots fell on one frequent value. Spread them over the distinct values instead.
        indices = np.linspace(0, len(distinct) - 1, unused + 1).astype(np.int64)
        knots = np.union1d(knots, distinct[indices])
    fields = {"low": knots[0], "high": knots[-1], "knots": knots.tolist()}
    return fields, np.interp(quantiles, knots, np.arange(len(knots)))

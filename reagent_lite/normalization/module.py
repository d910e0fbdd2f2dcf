"""The first layer of every network: the fitted transforms, applied to raw features."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from reagent_lite.normalization.embedding import Embedding
from reagent_lite.normalization.transforms import Transform

_NONLINEAR = ("probability", "boxcox", "quantile")
_VALUES_PER_CHUNK = 1_000_000


class Normalizer(nn.Module):
    """Maps encoded raw features, [B, F] in float64, to [B, width] in float32, finite and bounded.

    The outputs are, in order: the standardized numbers, grouped by their curve; the one-hot
    columns; the missing-value indicators; and each embedding's. If there are none, as when F is 0,
    the output is one column of zeros, so that the next layer always has an input.

    Each step handles all the features of a kind at once, and is skipped when there are none. The
    exported graph therefore has the same few nodes however many features there are.

    Attributes:
        width: The number of outputs, at least 1.
        sources: For each output, the index of the feature that it comes from.
    """

    number_columns: Tensor
    value_columns: Tensor
    missing_columns: Tensor
    flagged_values: Tensor
    low: Tensor
    high: Tensor
    center: Tensor
    scale: Tensor
    origin: Tensor
    power: Tensor
    knots: Tensor
    gaps: Tensor

    def __init__(self, transforms: Sequence[Transform]) -> None:
        super().__init__()
        by_curve: dict[str, list[int]] = {curve: [] for curve in ("linear", *_NONLINEAR)}
        for column, each in enumerate(transforms):
            if each.has_number:
                by_curve[each.kind if each.kind in _NONLINEAR else "linear"].append(column)
        self._curve_sizes = {curve: len(columns) for curve, columns in by_curve.items() if columns}
        numbers = [column for columns in by_curve.values() for column in columns]
        embedded = {c: each for c, each in enumerate(transforms) if each.kind == "embedding"}
        flagged = {c: each.values for c, each in enumerate(transforms) if c not in embedded}
        one_hot = [column for column, values in flagged.items() for _ in values]
        missing = [column for column, each in enumerate(transforms) if each.flag_missing]
        self.sources = numbers + one_hot + missing
        for column, each in embedded.items():
            self.sources += [column] * (len(each.values) + each.dimensions)
        self._embedded_columns = [
            (column, column + each.slots) for column, each in embedded.items()
        ]
        self.embeddings = nn.ModuleList(map(Embedding, embedded.values()))
        self.width = max(len(self.sources), 1)
        self._needs_gather = numbers != list(range(len(transforms)))
        self._register(
            torch.int64, number_columns=numbers, value_columns=one_hot, missing_columns=missing
        )

        numeric = [transforms[column] for column in numbers]
        boxcox = [transforms[column] for column in by_curve["boxcox"]]
        knots = [
            torch.tensor(transforms[column].knots, dtype=torch.float64)
            for column in by_curve["quantile"]
        ]
        self._clip = max((each.clip for each in numeric), default=0.0)
        self._has_bounds = any(each.low is not None or each.high is not None for each in numeric)
        self._register(
            torch.float64,
            flagged_values=[value for values in flagged.values() for value in values],
            low=[-torch.inf if each.low is None else each.low for each in numeric],
            high=[torch.inf if each.high is None else each.high for each in numeric],
            center=[_center_and_scale(each)[0] for each in numeric],
            scale=[_center_and_scale(each)[1] for each in numeric],
            origin=[(each.low or 0.0) - each.shift for each in boxcox],
            power=[each.power for each in boxcox],
            # No value exceeds an infinite knot, so the padding adds nothing to a rank.
            knots=_pad([each[:-1] for each in knots], torch.inf),
            gaps=_pad([each.diff() for each in knots], 1.0),
        )

    def _register(self, dtype: torch.dtype, **buffers: Any) -> None:
        # They stay out of checkpoints: the stored normalization is their only source.
        for name, values in buffers.items():
            self.register_buffer(name, torch.as_tensor(values, dtype=dtype), persistent=False)

    def forward(self, raw: Tensor, fold: Tensor | None = None) -> Tensor:
        """`fold` [B] is for training rows, which take the vectors learned without their unit."""
        # A whole data set goes through in chunks, to bound the float64 intermediates.
        rows = max(_VALUES_PER_CHUNK // (self.width + self.knots.numel()), 256)
        if torch.compiler.is_exporting() or len(raw) <= rows:
            return self._normalize(raw, fold)
        normalized = raw.new_empty((len(raw), self.width), dtype=torch.float32)
        for start in range(0, len(raw), rows):
            chunk = slice(start, start + rows)
            normalized[chunk] = self._normalize(raw[chunk], None if fold is None else fold[chunk])
        return normalized

    def _normalize(self, raw: Tensor, fold: Tensor | None) -> Tensor:
        if not self.sources:
            return raw.new_zeros((raw.shape[0], 1), dtype=torch.float32)
        outputs, indicators = [], []
        if self._curve_sizes:
            numbers = raw.index_select(1, self.number_columns) if self._needs_gather else raw
            outputs.append(self._standardize(numbers))
        if len(self.value_columns):
            indicators.append(raw.index_select(1, self.value_columns) == self.flagged_values)
        if len(self.missing_columns):
            indicators.append(raw.index_select(1, self.missing_columns).isnan())
        if indicators:
            outputs.append(_concatenate(indicators).float())
        for (start, stop), embedding in zip(self._embedded_columns, self.embeddings, strict=True):
            outputs.append(embedding(raw[:, start:stop], fold))
        return _concatenate(outputs)

    def _standardize(self, raw: Tensor) -> Tensor:
        values = raw.maximum(self.low).minimum(self.high) if self._has_bounds else raw
        sizes = list(self._curve_sizes.values())
        groups = values.split(sizes, dim=1) if len(sizes) > 1 else (values,)
        transformed = [
            self._apply_curve(curve, group)
            for curve, group in zip(self._curve_sizes, groups, strict=True)
        ]
        z_scores = ((_concatenate(transformed) - self.center) / self.scale).float()
        return torch.where(raw.isnan(), 0.0, z_scores.clamp(-self._clip, self._clip))

    def _apply_curve(self, curve: str, values: Tensor) -> Tensor:
        if curve == "probability":
            return (values / (1 - values)).log()
        if curve == "boxcox":
            return (values - self.origin) ** self.power
        if curve == "quantile":
            # Linear interpolation of the rank: each interval between knots adds from 0 to 1.
            return ((values.unsqueeze(2) - self.knots) / self.gaps).clamp(0.0, 1.0).sum(dim=2)
        return values


def _center_and_scale(transform: Transform) -> tuple[float, float]:
    """The standardization. Box-Cox's affine steps are folded into it, which leaves one power."""
    if transform.kind != "boxcox":
        return transform.center, transform.scale
    unit = transform.shift**transform.power
    return unit * (1 + transform.power * transform.center), unit * transform.power * transform.scale


def _pad(rows: list[Tensor], fill: float) -> Tensor:
    if not rows:
        return torch.empty(0)
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=fill)


def _concatenate(parts: list[Tensor]) -> Tensor:
    """Side by side. A single part is returned as it is, which saves a node in the graph."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

"""The first layer of every network: the transforms, applied to raw features."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from reagent_lite.normalization.transforms import Transform

_CURVED = ("probability", "boxcox", "quantile")
_VALUES_AT_ONCE = 1_000_000


class Normalizer(nn.Module):
    """Encoded raw features [B, F] in float64 to [B, width] in float32, finite and bounded.

    The outputs are the numbers, grouped by curve, then the flags of values, then those of missing
    values; `sources` gives the feature behind each. Every step works on all the features of a
    kind at once, and is left out when there are none, so that the exported graph stays small.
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
        groups: dict[str, list[int]] = {curve: [] for curve in ("line", *_CURVED)}
        for column, each in enumerate(transforms):
            if each.has_number:
                groups[each.kind if each.kind in _CURVED else "line"].append(column)
        self._sizes = {curve: len(group) for curve, group in groups.items() if group}
        numbers = [column for group in groups.values() for column in group]
        valued = [column for column, each in enumerate(transforms) for _ in each.values]
        missing = [column for column, each in enumerate(transforms) if each.flag_missing]
        self.sources = numbers + valued + missing
        self.width = max(len(self.sources), 1)
        self._all_in_order = numbers == list(range(len(transforms)))
        self._keep(torch.int64, number_columns=numbers, value_columns=valued)
        self._keep(torch.int64, missing_columns=missing)

        ordered = [transforms[column] for column in numbers]
        powers = [transforms[column] for column in groups["boxcox"]]
        ranked = [
            torch.tensor(transforms[c].knots, dtype=torch.float64) for c in groups["quantile"]
        ]
        self._clip = max((each.clip for each in ordered), default=0.0)
        self._bounded = any(each.low is not None or each.high is not None for each in ordered)
        self._keep(
            torch.float64,
            flagged_values=[value for each in transforms for value in each.values],
            low=[-torch.inf if each.low is None else each.low for each in ordered],
            high=[torch.inf if each.high is None else each.high for each in ordered],
            center=[_standardization(each)[0] for each in ordered],
            scale=[_standardization(each)[1] for each in ordered],
            origin=[(each.low or 0.0) - each.shift for each in powers],
            power=[each.power for each in powers],
            # No value passes the padding's knots, so they add nothing to its place.
            knots=_padded([knots[:-1] for knots in ranked], torch.inf),
            gaps=_padded([knots.diff() for knots in ranked], 1.0),
        )

    def _keep(self, dtype: torch.dtype, **buffers: Any) -> None:
        # Not in the state dict: the stored normalization is the one source of these.
        for name, values in buffers.items():
            self.register_buffer(name, torch.as_tensor(values, dtype=dtype), persistent=False)

    def forward(self, raw: Tensor) -> Tensor:
        # A whole data set goes through in pieces: its float64 copies would be many times its size.
        rows = max(_VALUES_AT_ONCE // (self.width + self.knots.numel()), 256)
        if torch.compiler.is_exporting() or len(raw) <= rows:
            return self._normalize(raw)
        normalized = raw.new_empty((len(raw), self.width), dtype=torch.float32)
        for start in range(0, len(raw), rows):
            normalized[start : start + rows] = self._normalize(raw[start : start + rows])
        return normalized

    def _normalize(self, raw: Tensor) -> Tensor:
        parts, flags = [], []
        if self._sizes:
            numbers = raw if self._all_in_order else raw.index_select(1, self.number_columns)
            parts.append(self._numbers(numbers))
        if len(self.value_columns):
            flags.append(raw.index_select(1, self.value_columns) == self.flagged_values)
        if len(self.missing_columns):
            flags.append(raw.index_select(1, self.missing_columns).isnan())
        if flags:
            parts.append(_joined(flags).float())
        return _joined(parts) if parts else raw.new_zeros((raw.shape[0], 1), dtype=torch.float32)

    def _numbers(self, raw: Tensor) -> Tensor:
        values = raw.maximum(self.low).minimum(self.high) if self._bounded else raw
        sizes = list(self._sizes.values())
        pieces = values.split(sizes, dim=1) if len(sizes) > 1 else (values,)
        curved = [self._curve(*pair) for pair in zip(self._sizes, pieces, strict=True)]
        standard = ((_joined(curved) - self.center) / self.scale).float()
        return torch.where(raw.isnan(), 0.0, standard.clamp(-self._clip, self._clip))

    def _curve(self, curve: str, values: Tensor) -> Tensor:
        if curve == "probability":
            return (values / (1 - values)).log()
        if curve == "boxcox":
            return (values - self.origin) ** self.power
        if curve == "quantile":
            return ((values.unsqueeze(2) - self.knots) / self.gaps).clamp(0.0, 1.0).sum(dim=2)
        return values


def _standardization(transform: Transform) -> tuple[float, float]:
    """The center and scale, into which the linear parts of a Box-Cox curve are folded."""
    if transform.kind != "boxcox":
        return transform.center, transform.scale
    unit = transform.shift**transform.power
    return unit * (1 + transform.power * transform.center), unit * transform.power * transform.scale


def _padded(rows: list[Tensor], fill: float) -> Tensor:
    if not rows:
        return torch.empty(0)
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=fill)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

"""A sample of the training logs in bins, which a bundle carries so that drift can be measured.

It holds no raw row: only the bin of each value, and each row's step and unit as small numbers.
"""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel
from scipy.sparse import csr_array

from reagent_lite.arrays import Codes, Floats, Ints
from reagent_lite.data.convert import stable_hashes
from reagent_lite.data.encode import encode_features, to_numpy
from reagent_lite.data.schema import Feature

Column = Any
"""An Arrow array of text, or a NumPy array of numbers in which NaN is missing."""
Role = Literal["feature", "action", "reward"]

_QUANTILES = np.linspace(0.1, 0.9, 9)
_COMMON = 0.02  # the share of the rows from which one value has a bin of its own
_MAX_CATEGORIES, _OTHER_BINS = 12, 4


class Bins(BaseModel):
    """How one column is binned. Bin 0 holds the missing values."""

    name: str
    role: Role = "feature"
    edges: list[float] = []
    """For numbers: the least value of each bin but the first."""
    categories: list[str] | None = None
    """For text: the values with a bin of their own. A hash spreads the rest over a few more."""
    follows_actions: bool = False
    """Earlier actions move it, so under another policy only first steps are expected to match."""

    @classmethod
    def fit(cls, name: str, column: Column, role: Role = "feature") -> Self:
        if not isinstance(column, np.ndarray):
            counts = pc.value_counts(column.drop_null()).to_pylist()
            counts.sort(key=lambda each: (-each["counts"], each["values"]))
            common = [each["values"] for each in counts if each["counts"] >= _COMMON * len(column)]
            return cls(name=name, role=role, categories=common[:_MAX_CATEGORIES])
        numbers = _single_precision(column[np.isfinite(column)])
        if not len(numbers):
            return cls(name=name, role=role)
        values, counts = np.unique(numbers, return_counts=True)
        spikes = values[counts >= _COMMON * len(numbers)]
        if len(spikes) > _MAX_CATEGORIES:
            spikes = spikes[:0]
        quantiles = np.quantile(numbers, _QUANTILES, method="lower")
        edges = np.concatenate([quantiles, spikes, np.nextafter(spikes, np.inf)])
        return cls(name=name, role=role, edges=np.unique(edges).tolist())

    @property
    def size(self) -> int:
        if self.categories is None:
            return 2 + len(self.edges)
        return 1 + len(self.categories) + _OTHER_BINS

    def codes(self, column: Column) -> Codes:
        """The bin of each value."""
        if self.categories is None:
            found = np.searchsorted(self.edges, _single_precision(column), side="right")
            return np.where(np.isnan(column), 0, 1 + found).astype(np.uint8)
        distinct = pc.unique(column).drop_null()
        own = to_numpy(pc.index_in(distinct, pa.array(self.categories, distinct.type)))
        hashed = len(self.categories) + stable_hashes(distinct) % _OTHER_BINS
        of_distinct = np.append(1 + np.where(np.isnan(own), hashed, own), 0).astype(np.uint8)
        indices = pc.index_in(column, distinct).fill_null(len(distinct))
        return of_distinct.take(to_numpy(indices, np.int64))

    def labels(self) -> list[str]:
        if self.categories is not None:
            others = [f"others, part {part + 1}" for part in range(_OTHER_BINS)]
            return ["missing", *self.categories, *others]
        if not self.edges:
            return ["missing", "any value"]
        labels = ["missing", f"below {self.edges[0]:.4g}"]
        for low, high in zip(self.edges, self.edges[1:], strict=False):
            is_one_value = np.nextafter(np.float32(low), np.inf) == high
            labels.append(f"{low:.4g}" if is_one_value else f"{low:.4g} to {high:.4g}")
        return [*labels, f"above {self.edges[-1]:.4g}"]

    def statistics(self, codes: Codes, of_training: Codes) -> Floats:
        """[rows, bins + 1]: a flag for each bin, and last the value's rank in the training logs.

        The rank shows a shift of a number sooner than any one bin does. For text it is 0.
        """
        counts = np.bincount(of_training, minlength=self.size)[1:]
        ranks = (np.cumsum(counts) - counts / 2) / max(counts.sum(), 1) - 0.5
        rank = np.append(0.0, ranks) if self.categories is None else np.zeros(self.size)
        return np.column_stack([np.eye(self.size), rank])[codes]


class Header(BaseModel):
    columns: list[Bins]
    episode_steps: float | None = None
    """The median length of a finished episode; None unless most are finished."""
    reward_is_reweighted: bool = False
    """Whether the rewards are weighted to the bundle's policy, which needs propensities."""


@dataclass(frozen=True)
class Reference:
    """N rows of the training logs. The actions are the bundle's own in those states."""

    header: Header
    codes: Codes
    """[N, columns]"""
    unit: Ints
    """[N]: numbered from 0."""
    step: Ints
    weight: Floats
    """[N]: the sample weight."""
    ratio: Floats
    """[N]: the bundle's probability of the logged action over the propensity, or else 1."""

    def to_bytes(self, **more: Any) -> bytes:
        header = np.frombuffer(self.header.model_dump_json().encode(), np.uint8)
        arrays: dict[str, Any] = vars(self) | {"header": header} | more
        file = io.BytesIO()
        np.savez_compressed(file, **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        with np.load(io.BytesIO(content)) as stored:
            header = Header.model_validate_json(stored["header"].tobytes())
            arrays = [stored[name] for name in ("codes", "unit", "step", "weight", "ratio")]
        return cls(header, *arrays)


def feature_columns(
    structs: Any, features: list[Feature], decided: Floats | float = np.nan
) -> dict[str, Column]:
    """Each feature of a column of structs: text as it was logged, and numbers as encoded.

    Text is not encoded, since a vocabulary keeps the values that were common by chance in training.
    A time is compared by its age at `decided`, and a list by its length.
    """
    features = [feature for feature in features if _can_drift(feature)]
    fields: Mapping[str, Any] = {}
    if pa.types.is_struct(structs.type):
        fields = dict(zip(structs.type.names, structs.flatten(), strict=True))
    numeric = [feature for feature in features if feature.kind == "number"]
    encoded = encode_features(structs, numeric, decided)
    numbers = dict(zip([feature.name for feature in numeric], encoded.T, strict=True))
    missing = pa.nulls(len(structs))
    return {
        feature.name: numbers[feature.name]
        if feature.name in numbers
        else fields.get(feature.name, missing).cast(pa.string())
        for feature in features
        if feature.kind is not None
    }


def action_columns(features: list[Feature], encoded: Floats) -> dict[str, Column]:
    """The features of parametric or continuous actions, from [rows, features] as encoded."""
    columns = {}
    for feature, values in zip(features, encoded.T, strict=True):
        if not _can_drift(feature):
            continue
        columns[f"action.{feature.name}"] = values
        if feature.categories is not None:
            codes = pa.array(values, from_pandas=True).cast(pa.int64())
            columns[f"action.{feature.name}"] = pa.array([*feature.categories, "(rare)"]).take(
                codes
            )
    return columns


def _can_drift(feature: Feature) -> bool:
    """The latest requests always have other hours and weekdays than whole weeks of logs."""
    return feature.part not in ("epoch", "hour", "weekday", "id")


def sum_by(groups: Ints, values: Floats) -> Floats:
    """[groups, columns]: the sums of the rows of `values` in each of the groups 0, 1, ..."""
    members = csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))))
    return np.asarray(members @ values)


def _single_precision(numbers: Floats) -> Any:
    """So that 0.1 from a float32 column and 0.1 from a request fall in one bin."""
    return numbers.clip(-3e38, 3e38).astype(np.float32)

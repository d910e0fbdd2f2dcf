"""Candidates that a request gives by their ids in the bundle's item table."""

import hashlib
import math
from collections.abc import Mapping, Sequence, Set
from typing import Any

import msgspec

from reagent_lite.data.items import MAX_UNLISTED, ItemTable
from reagent_lite.data.schema import Feature
from reagent_lite.data.values import (
    EMPTY_TEXT,
    BadValueError,
    Vocabulary,
    is_list,
    to_scalar,
    to_text,
)
from reagent_lite.serving.encoding import (
    Anomaly,
    FeatureMapEncoder,
    Features,
    check_count,
    too_many_features,
)
from reagent_lite.serving.schemas import MAX_EXTRA_FEATURES, MAX_NAME, RequestError, describe


class ItemActions:
    """Like `ParametricActions`. Each item is encoded once, when a request first names it.

    What `encode` gives for the log is an item's id or, for a candidate that the request described,
    a map of its `id` and `features`.
    """

    def __init__(
        self,
        items: ItemTable,
        features: Sequence[Feature],
        rare: Set[int] = frozenset(),
        *,
        any_id: bool = False,
    ) -> None:
        """With `any_id`, an id that the table lacks is an item with no other feature."""
        self.items, self._any_id = items, any_id
        self._encoder = FeatureMapEncoder(
            "possible_actions", features, may_be_empty=True, rare=rare
        )
        self._vocabulary = Vocabulary(items.ids)
        self._encoded: dict[str, tuple[list[float], Features]] = {}
        self.has_ages = self._encoder.has_ages

    def encode(
        self, candidates: list[Any] | None, anomalies: list[Anomaly], decided: float = math.nan
    ) -> tuple[list[Any], list[Any]]:
        if candidates is None:
            if len(self.items.ids) > MAX_UNLISTED:
                raise RequestError("possible_actions", "is required: a list of item ids.")
            candidates = self.items.ids
        check_count(candidates)
        rows, logged = [], {}
        extra = 0
        for index, candidate in enumerate(candidates):
            try:
                id = self.id_of(candidate)
                if isinstance(candidate, Mapping) or id not in self.items.row_of:
                    described = candidate if isinstance(candidate, Mapping) else {}
                    row, features = self._encoder.encode(described, anomalies, decided=decided)
                    entry: Any = {"id": id, "features": features}
                    extra += len(features) - len(row)
                else:
                    row, entry = self._row(id, decided), id
                if id in logged:
                    raise RequestError("", f"repeats the item {describe(id)}. List each once.")
            except RequestError as error:
                raise error.within(f"possible_actions[{index}]") from None
            rows.append(row)
            logged[id] = entry
            if extra > MAX_EXTRA_FEATURES:
                raise too_many_features("possible_actions")
        return rows, list(logged.values())

    def labels(self, candidates: list[Any] | None) -> list[Any]:
        """Each candidate's id: as it was given, or else as the log spells it."""
        if candidates is None:
            return self.items.ids
        return [self.id_of(each) if isinstance(each, Mapping) else each for each in candidates]

    def features_of(self, id: Any) -> Features:
        """An item that the table lacks has its id and no other feature."""
        name = self.id_of(id, any_id=True)
        row = self.items.row_of.get(name)
        return {self.items.key: name} if row is None else self.items.features(row)

    def id_of(self, candidate: Any, *, any_id: bool = False) -> str:
        """As the log spells it. A new item without an id gets one from its features."""
        if type(candidate) is str and candidate in self.items.row_of:
            return candidate
        is_described = isinstance(candidate, Mapping)
        if is_described and candidate.get(self.items.key) is None:
            features = self._encoder.encode_logged(candidate, [])[1]
            digest = hashlib.blake2b(msgspec.json.encode(features, order="sorted"), digest_size=8)
            return f"new-{digest.hexdigest()}"
        raw = candidate[self.items.key] if is_described else candidate
        try:
            value = None if is_list(raw) else to_scalar(raw)
        except BadValueError:
            value = None
        row = None if value is None else self._vocabulary.find(value)
        if row is not None:
            return self.items.ids[row]
        id = "" if value is None else to_text(value).strip()
        if id in EMPTY_TEXT or len(id) > MAX_NAME or id[0] in "[{":
            problem = (
                f"must be an item's id, or a map of a new item's features, not {describe(raw)}."
            )
            raise RequestError("", problem)
        if not (is_described or any_id or self._any_id):
            problem = (
                f"{describe(raw)} is not in the bundle's item table, whose ids are such as "
                f"{self.items.ids[0]!r}. Send a new item as a map of its {self.items.key} and its "
                "features."
            )
            raise RequestError("", problem)
        return id

    def _row(self, id: str, decided: float) -> list[float]:
        if id not in self._encoded:
            features = self.items.features(self.items.row_of[id])
            row, logged = self._encoder.encode_logged(features, [], may_lack_features=True)
            if not self.has_ages:  # then nothing in the row depends on the request
                row, logged = self._encoder.derive(row, logged, [], math.nan), {}
            self._encoded[id] = row, logged
        row, logged = self._encoded[id]
        return self._encoder.derive(row, logged, [], decided) if self.has_ages else row

"""Turning a batch of staged columns into a batch of the typed table, as the plan says."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reagent_lite.data.values import MAX_DEPTH
from reagent_lite.timeline.ingest import arrays, cells
from reagent_lite.timeline.ingest.cells import Cells, Reading
from reagent_lite.timeline.ingest.columns import (
    ACTION_ROLES,
    CANDIDATE_ROLES,
    MASK_ROLES,
    STATE_ROLES,
)
from reagent_lite.timeline.ingest.plan import FEATURE_TYPES, Plan
from reagent_lite.timeline.ingest.staging import MALFORMED, Key
from reagent_lite.timeline.manifest import FeatureType
from reagent_lite.timeline.problems import SEPARATOR, UNLISTED, Check

_CHECK_OF_TYPE: dict[str, Check] = {
    "boolean": "not_a_boolean",
    "time": "bad_time",
    "ids": "bad_ids",
}
_CHECK_OF_ROLE: dict[str, Check] = {
    "action_probability": "bad_probability",
    "action_index": "bad_action_index",
    "action_probabilities": "bad_distribution",
}
_TOO_DEEP = r"(?:[\[{][^\[\]{}]*){%d}" % (MAX_DEPTH + 1)  # noqa: UP031


class Converter:
    """Converts one batch. A value that cannot be read becomes null, and its row's `problem`."""

    def __init__(self, plan: Plan, source: int, staged: Mapping[Key, Cells], rows: int) -> None:
        self._plan, self._source = plan, plan.sources[source]
        self._staged, self._rows = staged, rows
        self.problem = pa.nulls(rows, pa.string())
        self._fail("unreadable", self._source.first.format, staged[MALFORMED].array)
        for key in (key for key in staged if key.form == "broken" and key.role):
            self._fail("bad_json", key.role, staged[key].array)
        readings = {key: plan.readings.get((source, key)) for key in staged}
        used = {key: reading for key, reading in readings.items() if reading}
        found = cells.read([staged[key] for key in used], list(used.values()))
        self._values = {key: values.array for key, values in zip(used, found, strict=True)}
        logs = plan.settings.logs
        for (key, reading), values in zip(used.items(), found, strict=True):
            if values.unread and (key.role != "ds" or logs.ds_start or logs.ds_end):
                self._fail_at(key, _check_for(key, reading), values.unread)
        self._check_containers()

    def columns(self, schema: pa.Schema) -> dict[str, pa.Array]:
        """The columns of the typed table that come from the logs. Those they lack are null."""
        plan = self._plan
        found = {key.role: array for key, array in self._values.items() if not key.path}
        metrics = self._features("metrics", dict.fromkeys(plan.metrics, "number"), self._rows)
        found |= {f"_metric{index}": array for index, array in enumerate(metrics.values())}
        if not self._source.is_feedback:
            for role in STATE_ROLES:
                features = self._features(role, plan.state, self._rows) if plan.has(role) else {}
                found[role] = _struct(features, _any_given(features, self._rows))
            found |= self._actions() | self._days() | self._extras(schema)
            if plan.has("weight") and not plan.settings.columns.weight:
                # A file's format gave weights, so the other files were not down-sampled.
                found.setdefault("weight", pa.repeat(1.0, self._rows))
        lacking = (field for field in schema if found.get(field.name) is None)
        return found | {field.name: pa.nulls(self._rows, field.type) for field in lacking}

    def _fail(self, check: Check, column: str, values: pa.Array) -> None:
        """Fail the rows in which `values` is not null. A row keeps its first problem."""
        if values.null_count < len(values):
            shown = pc.utf8_slice_codeunits(values.cast(pa.string()), 0, 100)
            record = pc.binary_join_element_wise(check, column, shown, SEPARATOR)
            self.problem = pc.coalesce(self.problem, record)

    def _fail_at(self, key: Key, check: Check, values: pa.Array) -> None:
        """The same for the values of a staged column, which may be the items of lists."""
        lists = self._staged.get(Key(key.role, form="lists"))
        if lists and not (key.path and key.role == "action_probabilities"):
            failed = np.flatnonzero(arrays.flags(values.is_valid()))[::-1]
            item = np.full(self._rows, -1)
            item[arrays.item_rows(lists.array)[failed]] = failed
            values = values.take(pa.array(item, mask=item < 0))
        self._fail(check, ".".join([key.role, *key.path]), values)

    def _check_containers(self) -> None:
        """Where a feature is a map or a vector, it is one in every row, and of one length."""
        for key, staged in self._staged.items():
            family = self._plan.families.get(key.role)
            if family is None or key.path not in family.containers:
                continue
            if key.form == "length" and (usual := family.containers[key.path]):
                differs = pc.and_(pc.greater(staged.array, 0), pc.not_equal(staged.array, usual))
                sizes = pc.if_else(differs, staged.array, None).cast(pa.string())
                self._fail_at(
                    key, "bad_vector", pc.binary_join_element_wise(sizes, str(usual), "/")
                )
            elif key.form == "value" and key.path:
                opened = self._is_container(key, len(staged.array))
                others = Cells(pc.if_else(opened, None, staged.array), staged.kind)
                (number,) = cells.read([others], [Reading("number")])
                for values in filter(None, number):
                    self._fail_at(key, "bad_json", values)

    def _features(
        self, role: str, types: Mapping[str, FeatureType], rows: int
    ) -> dict[str, pa.Array]:
        absent = {kind: pa.nulls(rows, arrow) for kind, arrow in FEATURE_TYPES.items()}
        features = {}
        for name, kind in types.items():
            keys = (Key(role, path) for path in self._plan.families[role].paths[name])
            found = [self._values[key] for key in keys if key in self._values] or [absent[kind]]
            features[name] = pc.coalesce(*found) if len(found) > 1 else found[0]
        return features

    def _actions(self) -> dict[str, pa.Array | None]:
        found = {role: self._candidates(role) for role in CANDIDATE_ROLES}
        for role, candidates in zip(ACTION_ROLES, CANDIDATE_ROLES, strict=True):
            found[role] = self._action(role, found[candidates])
        found["action_probabilities"] = self._distribution(found["possible_actions"])
        for role, mask_role in zip(CANDIDATE_ROLES, MASK_ROLES, strict=True):
            mask = self._lists(role if self._plan.masks else mask_role)
            if mask is not None and self._plan.has("possible_actions"):
                self._apply_mask(found, role, mask)
        return found

    def _lists(self, role: str) -> pa.Array | None:
        """A role's lists of plain values."""
        lists, items = self._staged.get(Key(role, form="lists")), self._values.get(Key(role))
        return None if lists is None or items is None else arrays.with_items(lists.array, items)

    def _candidates(self, role: str) -> pa.Array | None:
        plan = self._plan
        lists = self._staged.get(
            Key(f"{role}_mask" if plan.numbered_by_mask else role, (), "lists")
        )
        if lists is None:
            return None
        if plan.masks or plan.numbered_by_mask:
            numbers = pa.array(arrays.item_indices(lists.array)).cast(pa.string())
            return arrays.with_items(lists.array, numbers)
        size = len(arrays.items(lists.array)[1])
        names = self._values.get(Key(role), pa.nulls(size, pa.string()))
        if plan.action_kind == "discrete":
            return arrays.with_items(lists.array, names)
        self._fail_at(Key(role), "mixed_actions", names)
        features = self._features(role, plan.action_features, size)
        is_map = self._is_container(Key(role), size)
        self._fail_at(Key(role), "bad_possible_actions", pc.if_else(is_map, None, "a list of maps"))
        return arrays.with_items(lists.array, _struct(features, is_map))

    def _is_container(self, key: Key, size: int) -> np.ndarray:
        """For each cell of a staged column, whether it was a map or a vector."""
        opened = self._staged.get(key._replace(form="length"))
        return arrays.flags(opened.array.is_valid()) if opened else np.zeros(size, bool)

    def _action(self, role: str, candidates: pa.Array | None) -> pa.Array | None:
        plan = self._plan
        names = self._values.get(Key(role), pa.nulls(self._rows, pa.string()))
        if plan.action_parts:
            return pc.coalesce(self._joined_parts(role), names)
        if plan.action_kind == "discrete":
            written = self._staged.get(Key(role))
            if role != "action" or candidates is None or not written or written.kind != "csv":
                return names
            # As written, if that is how the candidates have it: NA or 1.0 can be a name.
            repeated = written.array.take(arrays.item_rows(candidates))
            is_listed = arrays.flags(pc.equal(repeated, arrays.items(candidates)[1]))
            return pc.if_else(arrays.any_item(candidates, is_listed), written.array, names)
        self._fail("mixed_actions", role, names)
        features = self._features(role, plan.action_features, self._rows)
        acts = _any_given(features, self._rows)
        if candidates is not None and not acts.all():
            # ReAgent writes {} for no action. It is one only if it is among the candidates.
            listed = arrays.items(candidates)[1]
            fields = dict(zip(plan.action_features, listed.flatten(), strict=True))
            has_empty = arrays.any_item(candidates, ~_any_given(fields, len(listed)))
            is_stated = self._is_container(Key(role), self._rows)
            if role == "action" and Key("action_index") in self._values:
                is_stated = is_stated | arrays.flags(self._values[Key("action_index")].is_valid())
            acts |= has_empty & is_stated
        return _struct(features, acts)

    def _joined_parts(self, role: str) -> pa.Array:
        """One name for an action in several parts, such as mail|18."""
        parts = self._features(role, dict.fromkeys(self._plan.action_parts, "text"), self._rows)
        acts = _any_given(parts, self._rows)
        for name, part in parts.items():
            is_lacking = acts & arrays.flags(part.is_null())
            self._fail("missing_value", f"{role}.{name}", pc.if_else(is_lacking, "", None))
        if len(parts) == 1:
            return next(iter(parts.values()))
        escaped = (pc.replace_substring_regex(part, r"[|\\]", r"\\\0") for part in parts.values())
        return pc.binary_join_element_wise(*escaped, "|")

    def _distribution(self, candidates: pa.Array | None) -> pa.Array | None:
        """Each row's probabilities in the order of its candidates, given as a list or as a map."""
        role = "action_probabilities"
        listed = self._lists(role)
        by_name = {k.name: array for k, array in self._values.items() if k.role == role and k.path}
        if not by_name:
            return listed
        is_map = _any_given(by_name, self._rows)
        if candidates is None or self._plan.action_kind != "discrete":
            self._fail("bad_distribution", role, pc.if_else(is_map, UNLISTED, None))
            return listed
        column = pc.index_in(arrays.items(candidates)[1], pa.array(by_name)).cast(pa.int64())
        cell = pc.add(pc.multiply(column, self._rows), arrays.item_rows(candidates))
        chances = pa.concat_arrays(list(by_name.values())).take(cell).fill_null(0.0)
        if listed is None:
            listed = pa.nulls(self._rows, pa.list_(pa.float64()))
        return pc.if_else(is_map, arrays.with_items(candidates, chances), listed)

    def _apply_mask(self, found: dict[str, pa.Array | None], role: str, mask: pa.Array) -> None:
        """Leave out the candidates that a mask forbids, with their probabilities."""
        candidates = found[role]
        if candidates is None:
            return
        listed, masked = arrays.lengths(candidates), arrays.lengths(mask)
        allowed = arrays.lengths(_masked(mask, mask))  # the list may be of those alone
        differs = (listed > 0) & (masked > 0) & (listed != masked) & (listed != allowed)
        self._fail("bad_mask", f"{role}_mask", pc.if_else(differs, "", None))
        found[role] = _masked(candidates, mask)
        if role != "possible_actions":
            return
        if (chances := found["action_probabilities"]) is not None:
            found["action_probabilities"] = _masked(chances, mask)
        if (index := self._values.get(Key("action_index"))) is not None:
            # The index counts the forbidden candidates too.
            rows, logged = arrays.item_rows(mask), index.fill_null(0).to_numpy()
            forbidden = ~arrays.flags(arrays.items(mask)[1])
            before = rows[forbidden & (arrays.item_indices(mask) < logged[rows])]
            shift = np.where(listed == masked, np.bincount(before, minlength=self._rows), 0)
            found["action_index"] = pc.subtract(index, shift)

    def _days(self) -> dict[str, pa.Array]:
        """`ds` as 2024-01-31 where it is a date, and otherwise as written."""
        micros = self._values.get(Key("ds"))
        if micros is None or micros.type == pa.string():
            return {}
        days = micros.cast(pa.timestamp("us")).cast(pa.date32(), safe=False).cast(pa.string())
        if days.null_count:
            (written,) = cells.read([self._staged[Key("ds")]], [Reading("name")])
            days = pc.coalesce(days, written.array)
        return {"ds": days, "ds_time": micros}

    def _extras(self, schema: pa.Schema) -> dict[str, pa.Array]:
        staged = {key.name: column for key, column in self._staged.items() if key.form == "extra"}
        aliases = self._plan.extras
        found = {aliases[name]: column.array for name, column in staged.items()}
        texts = [name for name in staged if schema.field(aliases[name]).type == pa.string()]
        read = cells.read([staged[name] for name in texts], [Reading("text")] * len(texts))
        for name, (text, _) in zip(texts, read, strict=True):
            found[aliases[name]] = text
            if (pc.max(pc.binary_length(text)).as_py() or 0) > MAX_DEPTH:
                is_deep = pc.match_substring_regex(text.cast(pa.binary()), _TOO_DEEP)
                self._fail("too_deep", name, pc.if_else(is_deep, "", None))
        return found


def _check_for(key: Key, reading: Reading) -> Check:
    if len(key.path) >= MAX_DEPTH:
        return "too_deep"
    if (key.role, reading.type) == ("sequence_number", "integer"):
        return "bad_sequence_number"
    return _CHECK_OF_ROLE.get(key.role) or _CHECK_OF_TYPE.get(reading.type, "not_a_number")


def _any_given(features: Mapping[str, pa.Array], rows: int) -> np.ndarray:
    given = np.zeros(rows, bool)
    for array in features.values():
        if not array.null_count:
            return np.ones(rows, bool)
        if array.null_count < rows:
            given |= arrays.flags(array.is_valid())
    return given


def _struct(features: Mapping[str, pa.Array], is_valid: np.ndarray) -> pa.Array | None:
    if not features:
        return None
    mask = None if is_valid.all() else pa.array(~is_valid)
    return pa.StructArray.from_arrays(list(features.values()), list(features), mask=mask)


def _masked(lists: pa.Array, mask: pa.Array) -> pa.Array:
    """The items that a mask allows. A list of another length than its mask stays whole."""
    applies = arrays.lengths(lists) == arrays.lengths(mask)
    keep = np.ones(arrays.lengths(lists).sum(), bool)
    allowed = arrays.flags(arrays.items(mask)[1])
    keep[applies[arrays.item_rows(lists)]] = allowed[applies[arrays.item_rows(mask)]]
    return arrays.filter_items(lists, keep)

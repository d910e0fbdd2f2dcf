"""The plan of a job: what the typed table holds, and how each staged column gets there."""

import difflib
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import pyarrow as pa

from reagent_lite.data.actions import ActionKind
from reagent_lite.data.values import MISSING_WORDS
from reagent_lite.errors import InputError
from reagent_lite.settings import Settings
from reagent_lite.timeline.ingest.cells import Kind, Reading
from reagent_lite.timeline.ingest.columns import (
    ACTION_ROLES,
    BOOLEAN_ROLES,
    CANDIDATE_ROLES,
    ID_ROLES,
    INTEGER_ROLES,
    MASK_ROLES,
    NUMBER_ROLES,
    STATE_ROLES,
    TIME_ROLES,
    Layout,
    is_flag_name,
)
from reagent_lite.timeline.ingest.inference import Inference
from reagent_lite.timeline.ingest.sources import Inputs
from reagent_lite.timeline.ingest.staging import Key
from reagent_lite.timeline.ingest.survey import (
    DATES,
    FRACTIONS,
    MASK_VOTES,
    MISSING,
    NUMBERS,
    SERVED_TIMES,
    Family,
    Seen,
    Survey,
    count,
)
from reagent_lite.timeline.manifest import FeatureType
from reagent_lite.timeline.problems import SLATES

FEATURE_TYPES = {"number": pa.float64(), "boolean": pa.bool_(), "text": pa.string()}
_SPARSE = re.compile(r".*id_(score_)?list_features")


class Plan:
    """What all the rows showed. It is made once, and only read afterwards."""

    state: dict[str, FeatureType]
    action_kind: ActionKind
    action_features: dict[str, FeatureType]
    action_parts: list[str]
    """The features that together name a discrete action, such as a channel and an hour."""
    times: set[str]
    """The features of states and candidates that are numbers, and stand for times."""
    id_lists: set[str]
    """Those that are text, and hold the JSON of a list of ids."""
    metrics: list[str]
    timed: bool
    """Whether `sequence_number` is a time."""
    masks: bool
    """Whether `possible_actions` holds masks over numbered actions."""
    numbered_by_mask: bool
    """Whether `possible_actions_mask` does, with no `possible_actions` to name them."""
    readings: dict[tuple[int, Key], Reading]
    """By source and column. A column without one is not used."""

    def __init__(
        self,
        inputs: Inputs,
        settings: Settings,
        survey: Survey,
        layouts: list[Layout],
        feedback_columns: list[str],
    ) -> None:
        self.settings, self.survey, self.layouts = settings, survey, layouts
        self.sources, self.late_rewards = inputs.sources, inputs.late_rewards
        self.warnings = list(inputs.warnings)
        self.label = inputs.sources[0].first.file.label
        self.feedback_label = inputs.sources[-1].first.file.label
        self.feedback_columns = feedback_columns
        staged = [
            (key.role, self.sources[source].is_feedback)
            for key, sources in survey.types.items()
            if key.form in ("value", "lists")
            for source in sources
        ]
        self._roles = {role for role, is_feedback in staged if not is_feedback}
        self._feedback_roles = {role for role, is_feedback in staged if is_feedback}

        self._infer = Inference(survey, self.sources, settings.logs, self.warnings)
        stated = settings.logs.feature_types
        as_text = {name for name, kind in stated.items() if kind in ("text", "ids")}
        self.times, self.id_lists = set(), set()
        self._served_times = {
            name
            for seen in survey.of(SERVED_TIMES)
            if self.sources[seen.source].first.file.service
            for name in json.loads(seen.look)
        }
        states = Family(survey, STATE_ROLES, as_text)
        actions = Family(survey, (*ACTION_ROLES, *CANDIDATE_ROLES), as_text)
        metrics = Family(survey, ("metrics",), as_text)
        self.families = {role: each for each in (states, actions, metrics) for role in each.roles}
        self.readings = {}
        self.state = self._plan_features(states, states.names("state_features"))
        self.metrics = list(self._plan_features(metrics, metrics.names("metrics"), "number"))
        self._plan_actions(actions)
        self._plan_masks()
        self._plan_other_roles()
        self._check()
        self.warnings += self._unused_columns()

    def has(self, role: str) -> bool:
        """Whether the decisions have a role's column."""
        return role in self._roles

    def feedback_has(self, role: str) -> bool:
        return role in self._feedback_roles

    @property
    def has_feedback(self) -> bool:
        return bool(self._feedback_roles)

    @cached_property
    def late_metrics(self) -> set[str]:
        """The metrics that come as feedback."""
        return {
            key.name
            for source, key in self.readings
            if key.role == "metrics" and self.sources[source].is_feedback
        }

    @cached_property
    def extras(self) -> dict[str, str]:
        """The typed table's name for each column that is carried along."""
        names = sorted(key.name for key in self.survey.types if key.form == "extra")
        return {name: f"_extra{index}" for index, name in enumerate(names)}

    def _extra_type(self, name: str) -> pa.DataType:
        """A carried column keeps its type if every source agrees on it, and is text otherwise."""
        types = {arrow for _, arrow in self.survey.types[Key("", (name,), "extra")].values()}
        return pa.string() if len(types) > 1 or types == {pa.null()} else types.pop()

    @cached_property
    def decimal_comma(self) -> list[str]:
        """The features whose text was found to have a decimal comma."""
        found = {
            key.name
            for (_, key), reading in self.readings.items()
            if key.path and key.role != "metrics" and reading.mark == "comma"
        }
        return [] if self.settings.logs.decimal else sorted(found)

    @cached_property
    def schema(self) -> pa.Schema:
        """The typed table of decisions."""
        state = _struct(self.state) if self.state else pa.null()
        action = pa.string() if self.action_kind == "discrete" else _struct(self.action_features)
        times = ("sequence_number", "timestamp", "ds_time")
        names = ("mdp_id", "decision_id", "unit_id", "model_version", "ds")
        types = dict.fromkeys(names, pa.string())
        types |= dict.fromkeys((*times, *INTEGER_ROLES), pa.int64())
        types |= dict.fromkeys(NUMBER_ROLES, pa.float64())
        types |= dict.fromkeys(BOOLEAN_ROLES, pa.bool_())
        types |= {"state_features": state, "action": action, "next_action": action}
        if self.has("next_state_features"):
            types["next_state_features"] = state
        if any(map(self.has, CANDIDATE_ROLES)) and self.action_kind != "continuous":
            types |= dict.fromkeys(CANDIDATE_ROLES, pa.list_(action))
        types["action_probabilities"] = pa.list_(pa.float64())
        types |= {alias: self._extra_type(name) for name, alias in self.extras.items()}
        return pa.schema(types | self._shared_columns() | {"_served": pa.bool_()})

    @cached_property
    def feedback_schema(self) -> pa.Schema:
        types = {"decision_id": pa.string(), "feedback_id": pa.string(), "timestamp": pa.int64()}
        types |= {"reward": pa.float64(), "terminal": pa.bool_()}
        return pa.schema(types | self._shared_columns())

    def _shared_columns(self) -> dict[str, pa.DataType]:
        metrics = {f"_metric{index}": pa.float64() for index in range(len(self.metrics))}
        return metrics | {"_position": pa.int64(), "_problem": pa.string(), "_torn": pa.bool_()}

    def is_plain(self, source: int) -> bool:
        """Whether casts alone read a source, so that Spark can do without DuckDB."""
        uses_masks = self.masks or any(map(self.has, MASK_ROLES))
        if uses_masks or self.action_parts or self.settings.episodes.from_flags:
            return False
        plain = {*MISSING, "typed", "boolean", "integer", "zero_led", "infinite"}
        plain |= {"decimal", "whole", "dotted", "iso"}
        for (index, key), reading in self.readings.items():
            if index != source:
                continue
            looks = {seen.look for seen in self.survey.of(key) if seen.source == source}
            is_parsed = reading.type in ("number", "integer", "seconds", "time")
            is_odd = reading.mark in ("comma", "unclear") or reading.counts == "spreadsheet_days"
            if len(key.path) > 1 or (is_parsed and (is_odd or not looks <= plain | {"text"})):
                return False
        return True

    def _sources_of(self, key: Key) -> Iterator[tuple[int, Kind]]:
        for source, (kind, _) in self.survey.types.get(key, {}).items():
            yield source, kind

    def _is_typed_by_people(self, source: int, kind: Kind) -> bool:
        """Whether words such as NULL mark missing values, as they do in CSV and spreadsheets."""
        return kind == "csv" or self.sources[source].is_spreadsheet

    def _plan_features(
        self, family: Family, names: list[str], fixed: FeatureType | None = None
    ) -> dict[str, FeatureType]:
        """The type of each feature. Its readings are added too."""
        types: dict[str, FeatureType] = {}
        stated = tuple(self.settings.logs.missing or ())
        for name in names:
            seen = family.seen(family.paths[name])
            chosen = self.settings.logs.feature_types.get(name)
            if not fixed and (chosen == "ids" or (not chosen and name in family.id_lists)):
                types[name] = "text"
                self.id_lists.add(name)
                for key in family.keys(family.paths[name]):
                    reading = Reading("ids", missing=stated)
                    self.readings |= {(source, key): reading for source, _ in self._sources_of(key)}
                continue
            types[name] = kind = fixed or self._infer.feature_type(name, seen, family.kinds(name))
            if not fixed and kind == "number" and chosen != "number":
                is_time = count(seen, *DATES) or family.has_typed_dates(name)
                if chosen == "time" or is_time or name in self._served_times:
                    self.times.add(name)
            missing = self._infer.missing_words(name, seen) if kind == "text" else ()
            order = None
            if kind == "number" and not fixed and count(seen, *DATES):
                order = self._infer.feature_date_order(name, seen)
            marks = self._infer.decimal_marks(name, seen) if kind == "number" else {}
            for key in family.keys(family.paths[name]):
                for source, cells in self._sources_of(key):
                    mark = marks.get(source, "plain")
                    if kind == "text":
                        words = missing if self._is_typed_by_people(source, cells) else ()
                        reading = Reading("name", missing=words, whole_numbers=bool(fixed))
                    elif order:
                        reading = Reading("seconds", mark, order, missing=stated)
                    else:
                        reading = Reading(kind, mark, missing=stated)
                    self.readings[source, key] = reading
        return types

    def _plan_actions(self, family: Family) -> None:
        names = family.names("action", "possible_actions")
        stated = self.settings.logs.feature_types
        self.action_kind, self.action_features, self.action_parts = "discrete", {}, []
        seen = {name: family.seen(family.paths[name]) for name in names}
        listed = family.names("possible_actions")
        self._refuse_slates(family, [name for name in names if name not in listed])
        if listed:
            self.action_kind = "parametric"
            self.action_features = self._plan_features(family, names)
        elif any(stated.get(name) == "text" or _is_words(seen[name]) for name in names):
            order = self.settings.columns.action
            first = [name for name in order if name in names] if isinstance(order, list) else []
            self.action_parts = list(dict.fromkeys([*first, *names]))
            self._plan_features(family, names, "text")
        elif names:
            self.action_kind = "continuous"
            self.action_features = self._plan_features(family, names, "number")

    def _plan_masks(self) -> None:
        votes, is_discrete = self.survey.of(MASK_VOTES), self.action_kind == "discrete"
        self.masks = is_discrete and count(votes, "mask") > count(votes, "names")
        self.numbered_by_mask = False
        are_listed = self.action_kind == "parametric" or self.survey.of(Key("possible_actions"))
        if not self.has("possible_actions_mask") or are_listed:
            return
        has_names = self.action_parts or count(self.survey.of(Key("action")), "text", "decimal")
        if is_discrete and not has_names:
            self.numbered_by_mask = True
            self._roles.add("possible_actions")
        else:
            self.warnings.append(
                "possible_actions_mask is not used: the actions are not numbered from 0, and "
                "no column possible_actions lists them in the mask's order."
            )

    def _refuse_slates(self, family: Family, names: list[str]) -> None:
        """A list of item numbers looks like a vector, but is no amount of anything."""
        if not family.containers.get(()) or "action" in self.settings.logs.feature_types:
            return
        seen = [each for name in names for each in family.seen(family.paths[name])]
        kinds = {kind for name in names for kind in family.kinds(name)}
        has_fractions = count(seen, *FRACTIONS) or kinds & {"float", "decimal"}
        if len(names) > 1 and not has_fractions:
            raise InputError(
                f"{self.label}: action holds lists of whole numbers, as a ranking of items does. "
                f"{SLATES} If the numbers are amounts, set logs.feature_types.action=number."
            )

    def _plan_other_roles(self) -> None:
        infer, from_flags = self._infer, self.settings.episodes.from_flags
        self.timed = not from_flags and (infer.sequence_has_dates() or infer.sequence_has_seconds())
        for key in (key for key in self.survey.types if key.form == "value"):
            is_feature = key.path and key.role != "action_probabilities"
            if is_feature or (from_flags and key.role in ("mdp_id", "sequence_number")):
                continue
            reading = self._reading_of(key.role)
            marks = infer.decimal_marks(key.role, self.survey.of(key))
            for source, kind in self._sources_of(key):
                own = replace(reading, mark=marks.get(source, "plain"))
                if key.role in ACTION_ROLES and self._is_typed_by_people(source, kind):
                    stated = self.settings.logs.missing
                    missing = MISSING_WORDS if stated is None else tuple(stated)
                    own = replace(own, missing=missing, whole_numbers=True)
                self.readings[source, key] = own

    def _reading_of(self, role: str) -> Reading:
        if role in (*NUMBER_ROLES, "action_probabilities"):
            return Reading("number", missing=tuple(self.settings.logs.missing or ()))
        if role in INTEGER_ROLES or (role == "sequence_number" and not self.timed):
            return Reading("integer")
        if role in (*BOOLEAN_ROLES, *MASK_ROLES) or (self.masks and role in CANDIDATE_ROLES):
            return Reading("boolean")
        order = self._infer.date_order(self.survey.of(*map(Key, TIME_ROLES)))
        # Dates in an unclear order have been refused, except in a ds that nothing depends on.
        if role in TIME_ROLES and (order or role != "ds"):
            counts = self._infer.what_numbers_count(role)
            return Reading("time", date_order=order or "day_first", counts=counts)
        return Reading("name", whole_numbers=role in ID_ROLES and self._infer.ids_mix_floats(role))

    def _check(self) -> None:
        settings, where = self.settings, self.label
        if settings.one_step and settings.episodes.from_flags:
            raise InputError("one_step and episodes.from_flags exclude each other. Remove one.")
        if not self.state:
            self._check_no_state()
        after = self.families["state_features"].names("next_state_features")
        if after and self.state and not set(after) & set(self.state):
            raise InputError(
                f"{where}: next_state_features has no feature of state_features. For a flat "
                "table, name each column as the state's with next_ before it."
            )
        has_reward = self.has("reward") or self.feedback_has("reward")
        features = [*self.state, *self.action_features, *self.action_parts, "action"]
        if (
            settings.items.path
        ):  # the types are of both tables, and are checked when they are joined
            features = list(settings.logs.feature_types)
        weighable = [*self.metrics, "reward"] if has_reward else self.metrics
        for key, stated, known in (
            ("logs.feature_types", settings.logs.feature_types, features),
            ("reward.weights", settings.reward.weights, weighable),
        ):
            for name in sorted(set(stated) - set(known)):
                near = difflib.get_close_matches(name, known, 5, cutoff=0)
                raise InputError(
                    f"The setting {key} names {name!r}, which the logs do not have. "
                    f"The nearest are: {', '.join(map(repr, near)) or 'none'}."
                )
        if self.metrics and not has_reward and not settings.reward.weights:
            raise InputError(
                f"{where} has metrics but no reward. Make the reward from them with a setting "
                f"such as reward.weights.{self.metrics[0]}=1."
            )
        for key, needs_time in (
            ("feedback.window", settings.feedback.window and not self.timed),
            ("logs.time_diff_from", settings.logs.time_diff_from == "timestamp"),
        ):
            if needs_time and not self.has("timestamp"):
                raise InputError(
                    f"{key} needs the time of each decision, and {where} has no column "
                    "'timestamp'. Set columns.timestamp to the column's name."
                )
        if (settings.logs.action_probability or 0) > 1 and self.action_kind != "continuous":
            raise InputError(
                f"logs.action_probability is {settings.logs.action_probability:g}, but the "
                "probability of a discrete action is at most 1."
            )

    def _check_no_state(self) -> None:
        """Logs without features must say so, unless a failed row explains why they have none."""
        has_failures = self.survey.of(*(key for key in self.survey.types if key.form == "broken"))
        if has_failures and self.settings.logs.bad_episodes == "stop":
            return
        logs = [source.first for source in self.sources if not source.is_feedback]
        if self.settings.columns.state_features != [] and not all(m.file.service for m in logs):
            raise InputError(
                f"{self.label}: state_features is empty in every row. Set columns.state_features "
                "to the columns that hold the features, or to [] if there are none."
            )

    def _unused_columns(self) -> Iterator[str]:
        """Warnings of columns that are only carried along, though they look as if they count."""
        if sparse := [name for name in self.extras if _SPARSE.fullmatch(name)]:
            yield (
                f"The policy does not see {', '.join(sparse)}. To use lists of ids, add their "
                "columns to columns.state_features, and set logs.feature_types.NAME=ids for each."
            )
        if self.settings.episodes.from_flags and self.has("mdp_id"):
            yield (
                "The logs have an mdp_id, but episodes.from_flags cuts episodes in file order "
                "whatever it says. If episodes are interleaved, remove that setting."
            )
        if self.settings.one_step:
            if not self.has("mdp_id") and (self.has("terminal") or self.has("truncated")):
                yield (
                    "one_step makes each row an episode, whatever its terminal flag says. If the "
                    "flags mark the ends of episodes, use episodes.from_flags=true instead."
                )
            return
        for name in filter(is_flag_name, self.extras):
            role = "truncated" if re.search("(?i)time|trunc", name) else "terminal"
            if not self.has(role):
                yield (
                    f"The column {name!r} is not used. If it marks the episodes that are {role}, "
                    f"set columns.{role}={name}."
                )


def _is_words(seen: list[Seen]) -> bool:
    return count(seen, "text", "capitals") > count(seen, *NUMBERS)


def _struct(features: dict[str, FeatureType]) -> pa.StructType:
    return pa.struct({name: FEATURE_TYPES[kind] for name, kind in features.items()})

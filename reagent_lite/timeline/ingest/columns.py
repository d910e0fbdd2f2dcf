"""Which of a table's columns plays which role."""

import difflib
import fnmatch
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from reagent_lite.data.values import MAX_FEATURES
from reagent_lite.errors import InputError
from reagent_lite.settings import Settings
from reagent_lite.settings.logs import Columns

# What an earlier timeline, ReAgent's or this one, added.
_DERIVED = (
    "next_action",
    "possible_next_actions",
    "possible_next_actions_mask",
    "time_diff",
    "began_earlier",
    "sequence_number_ordinal",
)
LOG_ROLES = (*Columns.model_fields, *_DERIVED)
FEEDBACK_ROLES = ("decision_id", "feedback_id", "timestamp", "reward", "metrics", "terminal")
KEY_ROLES = ("mdp_id", "sequence_number", "ds", "timestamp", "decision_id")

STATE_ROLES = ("state_features", "next_state_features")
ACTION_ROLES = ("action", "next_action")
CANDIDATE_ROLES = ("possible_actions", "possible_next_actions")
MASK_ROLES = ("possible_actions_mask", "possible_next_actions_mask")
FEATURE_ROLES = (*STATE_ROLES, *ACTION_ROLES, "metrics")
ID_ROLES = ("mdp_id", "decision_id", "feedback_id", "unit_id")
TIME_ROLES = ("sequence_number", "timestamp", "ds")
BOOLEAN_ROLES = ("terminal", "truncated", "began_earlier")
INTEGER_ROLES = ("action_index", "sequence_number_ordinal")
NUMBER_ROLES = ("reward", "action_probability", "time_diff", "weight")

MAX_ACTIONS = 100_000

_ALIASES = {
    "action_probability": "propensity",
    "state_features": "state",
    "next_state_features": "next_state",
    "terminal": "terminated",
}
_NEXT = re.compile(r"^next[\W_]?|[\W_]?next$", re.IGNORECASE)
_INDEX = re.compile(r"Unnamed: \d+|__index_level_\d+__")


@dataclass
class Layout:
    single: dict[str, str] = field(default_factory=dict)
    """Role to column."""
    flat: dict[str, dict[str, str]] = field(default_factory=dict)
    """Role to feature to column, where each feature has a column of its own."""
    extras: dict[str, str] = field(default_factory=dict)
    """The name in the output to the column, for the columns that are only carried along."""

    def has(self, role: str) -> bool:
        return role in self.single or role in self.flat


@functools.lru_cache(3 * MAX_FEATURES)
def loose(name: str) -> str:
    """A header without its case, spaces and punctuation: "MDP ID" is mdp_id."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name


def stated_names(settings: Settings) -> list[str]:
    """Every name and glob that the settings give for a column."""
    values = [*(value for _, value in settings.columns), settings.feedback.timestamp]
    names = (value if isinstance(value, list) else [value] for value in values if value)
    return [name for listed in names for name in listed]


def _wanted(role: str, roles: Collection[str], settings: Settings) -> list[str]:
    """The names under which a single column for `role` is looked for, best first."""
    stated = getattr(settings.columns, role, None)
    usual = [role, _ALIASES.get(role, role)]
    if roles is FEEDBACK_ROLES:
        if role == "timestamp" and settings.feedback.timestamp:
            return [settings.feedback.timestamp]
        return [stated, *usual] if isinstance(stated, str) else usual
    if stated is None:
        # A column that happens to be called "weight" is more likely in kilograms.
        return [] if role == "weight" else usual
    return [stated] if isinstance(stated, str) else []


def known_names(roles: Collection[str], settings: Settings) -> set[str]:
    """The loose names by which a header is told from a title."""
    names = [name for role in roles for name in _wanted(role, roles, settings)]
    return set(map(loose, [*names, *stated_names(settings)]))


def distinct(names: Sequence[str]) -> list[str]:
    """Names for columns that share one: the second `note` is `note_2`."""
    seen: Counter[str] = Counter()
    taken, result = set(names), []
    for name in names:
        seen[name] += 1
        while name and seen[name] > 1 and f"{name}_{seen[name]}" in taken:
            seen[name] += 1
        result.append(f"{name}_{seen[name]}" if name and seen[name] > 1 else name)
    return result


class _Columns:
    """A table's column names, and the ways to look for one."""

    def __init__(self, top: Sequence[str], nested: Sequence[str]) -> None:
        self.top = [name for name in top if name and not _INDEX.fullmatch(name)]
        self.all = dict.fromkeys([*self.top, *nested])
        self._by_loose = {loose(name): name for name in reversed(self.all)}
        self._by_prefix: dict[str, list[str]] = defaultdict(list)
        for column in (column for column in self.top if "." in column):
            self._by_prefix[loose(column.partition(".")[0])].append(column)

    def find(self, name: str) -> str | None:
        if name in self.all:
            return name
        return None if re.search(r"[*?\[]", name) else self._by_loose.get(loose(name))

    def dotted(self, prefix: str) -> dict[str, str]:
        """The columns prefix.NAME, by NAME."""
        features = {}
        for column in self._by_prefix.get(loose(prefix), ()):
            head, _, name = map(str.strip, column.partition("."))
            if name:
                # A header whose case was changed has changed the feature's name with it.
                recased = head != prefix and head != head.lower()
                features[name.lower() if recased else name] = column
        return features

    def listed(self, patterns: Sequence[str], taken: Collection[str] = ()) -> dict[str, str]:
        """The columns that names and globs stand for. Globs pass over those that are taken."""
        features = {}
        for pattern in patterns:
            if column := self.find(pattern):
                features[pattern] = column
                continue
            free = {column.strip(): column for column in self.all if column not in taken}
            matched = {name: free[name] for name in free if fnmatch.fnmatchcase(name, pattern)}
            lowered = {name.lower(): column for name, column in free.items()}
            features |= matched or {
                name: lowered[name] for name in lowered if fnmatch.fnmatchcase(name, pattern)
            }
        return features


def resolve(
    names: Sequence[str], roles: Collection[str], settings: Settings, nested: Sequence[str] = ()
) -> Layout:
    """Give each role its column, as far as there is one. `require` says what is lacking.

    `nested` are the dotted names of fields inside columns, which may play a role too.
    """
    columns, layout = _Columns(names, nested), Layout()
    claimed = {columns.find(name) for name in stated_names(settings)}
    for role in roles:
        wanted = _wanted(role, roles, settings)
        if role in FEATURE_ROLES and wanted and (dotted := columns.dotted(wanted[0])):
            layout.flat[role] = dotted
            continue
        for name in wanted:
            column = columns.find(name)
            is_alias = name == _ALIASES.get(role) and name != getattr(settings.columns, role)
            if column and not (is_alias and column in claimed):
                layout.single[role] = column
                break
    # A glob never takes a column that has a role, or that holds one: it could be the outcome.
    taken = set(layout.single.values())
    opened = {name[: dot.start()] for name in nested for dot in re.finditer(r"\.", name)}
    for role in ("action", "metrics", "next_state_features", "state_features"):
        patterns = getattr(settings.columns, role)
        if role in roles and patterns and not layout.has(role):
            patterns = [patterns] if isinstance(patterns, str) else patterns
            found = columns.listed(patterns, taken | opened)
            if role == "next_state_features":
                found = {_NEXT.sub("", name, count=1): column for name, column in found.items()}
            if found:
                layout.flat[role] = found
        taken |= set(layout.flat.get(role, {}).values())
    taken |= set(layout.flat.get("next_action", {}).values())
    if roles is LOG_ROLES:
        outputs = set(LOG_ROLES) - {"weight"}
        if layout.has("weight"):
            outputs.add("sample_weight")
        for column in (column for column in columns.top if column not in taken):
            name = column.strip()
            layout.extras[f"log_{name}" if name.casefold() in outputs else name] = column
    return layout


def check_width(count: int, role: str, where: str) -> None:
    if count > MAX_FEATURES:
        raise InputError(
            f"{where}: {role} has more than the limit of {MAX_FEATURES:,} features. "
            "If their names are ids, log the id as the value of one feature instead."
        )


def check_column_count(count: int, where: str) -> None:
    if count > 3 * MAX_FEATURES:
        raise InputError(f"{where} has {count:,} columns; the limit is {3 * MAX_FEATURES:,}.")


def require(
    names: Sequence[str],
    roles: Collection[str],
    settings: Settings,
    where: str,
    *,
    nested: Sequence[str] = (),
    late_rewards: bool,
    has_feedback: bool,
) -> None:
    """Refuse a table that lacks a needed column, or one that the settings name."""
    check_column_count(len(names), where)
    layout = resolve(distinct(names), roles, settings, nested)
    used = set(layout.single.values())
    for role, features in layout.flat.items():
        check_width(len(features), role, where)
        used.update(features.values())
    for name, count in Counter(names).items():
        if count > 1 and name in used:
            raise InputError(f"{where} has two columns named {name!r}. Rename or remove one.")
    columns = _Columns(names, nested)
    if roles is FEEDBACK_ROLES:
        lacking = _lacking_in_feedback(layout, settings)
    elif roles is LOG_ROLES:
        lacking = _lacking_in_logs(layout, columns, settings, late_rewards, has_feedback)
    else:
        return
    for setting, name, other_ways in lacking:
        shown = ", ".join(repr(column[:40]) for column in list(columns.all)[:20])
        if len(columns.all) > 20:
            shown += ", ..."
        free = [column for column in columns.all if column not in used]
        near = difflib.get_close_matches(name, free, 1, cutoff=0.75)
        guess = f" Is it {near[0]!r}?" if near else ""
        if name in stated_names(settings):
            mend = f"Correct that name in {setting}."
        else:
            mend = f"Set {setting} to the column's name{other_ways}."
        raise InputError(f"{where} has no column {name!r}; it has {shown or 'none'}.{guess} {mend}")


Lack = tuple[str, str, str]
"""The setting that names a column, the name that was looked for, and other ways to do without."""


def _lacking_in_feedback(layout: Layout, settings: Settings) -> Iterator[Lack]:
    if not layout.has("decision_id"):
        yield "columns.decision_id", settings.columns.decision_id or "decision_id", ""
    if not any(map(layout.has, ("reward", "metrics", "terminal"))):
        yield "columns.reward", settings.columns.reward or "reward", ""
    if settings.feedback.timestamp and not layout.has("timestamp"):
        yield "feedback.timestamp", settings.feedback.timestamp, ""


def _lacking_in_logs(
    layout: Layout, columns: _Columns, settings: Settings, late_rewards: bool, has_feedback: bool
) -> Iterator[Lack]:
    needs_reward = not late_rewards and not settings.reward.weights
    for role, stated in settings.columns:
        if role in ("reward", "metrics", "terminal") and late_rewards and not layout.has(role):
            continue  # it may name a column of the feedback
        for name in stated if isinstance(stated, list) else []:
            if not columns.listed([name]):
                yield f"columns.{role}", name, ""
        if stated and not layout.has(role):
            yield f"columns.{role}", stated if isinstance(stated, str) else stated[0], ""

    has_flags = layout.has("terminal") or layout.has("truncated")
    needed = {}
    if settings.episodes.from_flags:
        if not has_flags:
            needed["terminal"] = ": episodes.from_flags ends each episode at such a flag"
    elif not settings.one_step:
        needed["mdp_id"] = _without_ids(has_flags or any(map(is_flag_name, layout.extras)))
        needed["sequence_number"] = ""
    if settings.columns.state_features != []:
        needed["state_features"] = (
            ", or for a flat table to a list such as [age, user_*], or to [] if there are none"
        )
    needed["action"] = ""
    if needs_reward:
        needed["reward"] = ", or give --feedback, or make it from metrics with reward.weights"
    if settings.logs.ds_start or settings.logs.ds_end:
        needed["ds"] = ""
    if has_feedback:
        needed["decision_id"] = ""
    for role, other_ways in needed.items():
        if not layout.has(role):
            yield f"columns.{role}", role, other_ways


def is_flag_name(name: str) -> bool:
    """Whether other libraries, such as D4RL and RLlib, mark an episode's end under this name."""
    pattern = r"(is)?(done|terminal|terminated|termination|timeout|truncated|truncation)s?|islast"
    return re.fullmatch(pattern, loose(name)) is not None


def _without_ids(has_flags: bool) -> str:
    if has_flags:
        return (
            ", or episodes.from_flags=true if the rows are in order and each episode ends at a "
            "terminal or truncated flag"
        )
    return ", or one_step=true if each row is an episode of its own"

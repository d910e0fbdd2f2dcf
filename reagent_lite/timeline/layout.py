"""Which of a table's columns plays which role."""

import difflib
import fnmatch
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from reagent_lite.errors import InputError
from reagent_lite.settings import Settings
from reagent_lite.settings.logs import Columns
from reagent_lite.timeline.limits import MAX_FEATURES

# What an earlier timeline, Horizon's or this one, added.
_DERIVED = ("next_action", "possible_next_actions", "time_diff", "truncated", "began_earlier")
LOG_ROLES = (*Columns.model_fields, *_DERIVED, "sequence_number_ordinal")
FEEDBACK_ROLES = ("decision_id", "feedback_id", "timestamp", "reward", "metrics", "terminal")
KEY_ROLES = ("mdp_id", "sequence_number", "ds", "timestamp", "decision_id")
MAP_ROLES = ("state_features", "next_state_features", "action", "next_action", "metrics")
_ALIASES = {
    "action_probability": "propensity",
    "state_features": "state",
    "next_state_features": "next_state",
}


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


def loose(name: str) -> str:
    """A header without its case, spaces and punctuation: "MDP ID" is mdp_id."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name


def _wanted(role: str, roles: Collection[str], settings: Settings) -> list[str]:
    """The names under which a single column for `role` is looked for, best first."""
    stated = getattr(settings.columns, role, None)
    if isinstance(stated, list):
        return [role] if roles is FEEDBACK_ROLES else []
    if stated is None:
        return [role, _ALIASES.get(role, role)]
    return [stated, role] if roles is FEEDBACK_ROLES else [stated]


def known_names(roles: Collection[str], settings: Settings) -> set[str]:
    """The loose names by which a header is told from a title."""
    listed = (value for _, value in settings.columns if isinstance(value, list))
    names = [name for role in roles for name in _wanted(role, roles, settings)]
    return set(map(loose, [*names, *(name for value in listed for name in value)]))


def resolve(columns: Sequence[str], roles: Collection[str], settings: Settings) -> Layout:
    """Give each role its column, as far as `columns` allows. `require` says what is lacking."""
    columns = [name for name in columns if name and not _is_index(name)]
    by_loose = {loose(name): name for name in reversed(columns)}
    layout = Layout()
    stated = {
        _find(name, columns, by_loose) for _, name in settings.columns if isinstance(name, str)
    }
    listed = {n for _, names in settings.columns if isinstance(names, list) for n in names}
    for role in roles:
        wanted = _wanted(role, roles, settings)
        if role in MAP_ROLES and wanted and (dotted := _dotted(wanted[0], columns)):
            layout.flat[role] = dotted
            continue
        column = next(filter(None, (_find(name, columns, by_loose) for name in wanted)), None)
        by_alias = column and loose(column) == _ALIASES.get(role, "").replace("_", "")
        unstated = getattr(settings.columns, role, None) is None
        if column and not (by_alias and unstated and column in stated | listed):
            layout.single[role] = column
    # A glob never takes a column that has a role: it could be the outcome.
    taken = set(layout.single.values())
    for role in ("action", "metrics", "next_state_features", "state_features"):
        patterns = getattr(settings.columns, role)
        if role in roles and patterns is not None and not layout.has(role):
            patterns = [patterns] if isinstance(patterns, str) else patterns
            found = _listed(patterns, columns, by_loose, taken)
            if role == "next_state_features":
                affix = re.compile(r"^next[\W_]?|[\W_]?next$", re.IGNORECASE)
                found = {affix.sub("", name, count=1): column for name, column in found.items()}
            if found:
                layout.flat[role] = found
        taken |= set(layout.flat.get(role, {}).values())
    taken |= set(layout.flat.get("next_action", {}).values())
    if roles is LOG_ROLES:
        for column in columns:
            if column not in taken:
                clashes = column.strip().casefold() in LOG_ROLES
                layout.extras["log_" * clashes + column.strip()] = column
    return layout


def _is_index(name: str) -> bool:
    return re.fullmatch(r"Unnamed: \d+|__index_level_\d+__", name) is not None


def _find(name: str, columns: Collection[str], by_loose: dict[str, str]) -> str | None:
    if name in columns:
        return name
    return None if re.search(r"[*?\[]", name) else by_loose.get(loose(name))


def _dotted(prefix: str, columns: Sequence[str]) -> dict[str, str]:
    features = {}
    for column in columns:
        head, dot, name = (part.strip() for part in column.partition("."))
        if dot and name and loose(head) == loose(prefix):
            # A header whose case was changed has changed the feature's name with it.
            recased = head != prefix and head != head.lower()
            features[name.lower() if recased else name] = column
    return features


def _listed(
    patterns: Sequence[str], columns: Sequence[str], by_loose: dict[str, str], taken: set[str]
) -> dict[str, str]:
    features, exact = {}, set(columns)
    for pattern in patterns:
        if column := _find(pattern, exact, by_loose):
            features[pattern] = column
            continue
        free = [column for column in columns if column not in taken]
        matched = {c.strip(): c for c in free if fnmatch.fnmatchcase(c.strip(), pattern)}
        features |= matched or {
            c.strip().lower(): c for c in free if fnmatch.fnmatchcase(c.strip().lower(), pattern)
        }
    return features


def require(
    columns: Sequence[str],
    roles: Collection[str],
    settings: Settings,
    where: str,
    *,
    needs_reward: bool,
    needs_id: bool,
) -> None:
    """Refuse a table that lacks a needed column, or one that the settings name."""
    named = [name for name in columns if name]
    if len(named) > 3 * MAX_FEATURES:
        raise InputError(f"{where} has {len(named):,} columns; the limit is {3 * MAX_FEATURES:,}.")
    if len(set(named)) < len(named):
        twice = next(name for name in named if named.count(name) > 1)
        raise InputError(f"{where} has two columns named {twice!r}. Rename or remove one.")
    layout = resolve(columns, roles, settings)
    if roles is FEEDBACK_ROLES:
        if not layout.has("decision_id"):
            raise _missing("decision_id", "decision_id", named, where)
        if not any(map(layout.has, ("reward", "metrics", "terminal"))):
            raise _missing("reward", "reward", named, where)
        return
    by_loose = {loose(name): name for name in named}
    for role, stated in settings.columns:
        if role in ("reward", "metrics", "terminal") and not needs_reward and not layout.has(role):
            continue  # it may name a column of the feedback
        for name in stated if isinstance(stated, list) else []:
            if not _listed([name], named, by_loose, set()):
                raise _missing(role, name, named, where)
        if stated is not None and not layout.has(role):
            raise _missing(role, stated if isinstance(stated, str) else role, named, where)
    needed = ["mdp_id", "sequence_number"] * (not settings.one_step) + ["state_features", "action"]
    needed += ["reward"] * (needs_reward and not settings.reward.weights)
    needed += ["ds"] * bool(settings.logs.ds_start or settings.logs.ds_end)
    for role in needed + ["decision_id"] * needs_id:
        if not layout.has(role):
            raise _missing(role, role, named, where)


_OTHER_WAYS = {
    "mdp_id": ", or one_step=true if each row is an episode of its own",
    "sequence_number": ", or one_step=true if each row is an episode of its own",
    "state_features": ", or for a flat table to a list such as [age, user_*]",
    "reward": ", or give --feedback, or make it from metrics with reward.weights",
}


def _missing(role: str, name: str, columns: Sequence[str], where: str) -> InputError:
    shown = ", ".join(repr(name[:40]) for name in columns[:20]) + ", ..." * (len(columns) > 20)
    near = difflib.get_close_matches(name, columns, 1, cutoff=0.75)
    guess = f" Is it {near[0]!r}?" if near else ""
    return InputError(
        f"{where} has no column {name!r}; it has {shown or 'none'}.{guess} "
        f"Set columns.{role} to the column's name{_OTHER_WAYS.get(role, '')}."
    )

"""The checks that a row can fail: how one is recorded, and what the user is told."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal

from reagent_lite.data.values import MAX_DEPTH
from reagent_lite.settings.logs import Logs
from reagent_lite.timeline.dialect import Dialect

Check = Literal[
    "unreadable",
    "missing_value",
    "bad_sequence_number",
    "bad_time",
    "bad_json",
    "bad_vector",
    "bad_ids",
    "too_deep",
    "not_a_number",
    "not_a_boolean",
    "not_finite",
    "bad_probability",
    "other_probability",
    "bad_density",
    "bad_distribution",
    "bad_weight",
    "varying_weight",
    "mixed_actions",
    "action_not_possible",
    "bad_possible_actions",
    "bad_mask",
    "bad_action_index",
    "missing_action",
    "conflicting_rows",
    "conflicting_decisions",
    "after_terminal",
]
SEPARATOR = "\x1f"
UNLISTED = "a map by action"
SLATES = "Slates are not supported: each row holds one action."

_TEXTS: dict[str, str] = {
    "missing_value": "{column} is empty. Fill it in, or remove the row",
    "bad_sequence_number": "{column} is {value}, but the column holds integers or else times",
    "bad_time": "{column} is {value}, which is no date or time. Write it as 2024-01-31T12:00:00Z",
    "too_deep": f"{{column}} is nested deeper than the limit of {MAX_DEPTH}. Leave it out",
    "not_a_boolean": "{column} is {value}, but should be true or false",
    "not_finite": "{column} is {value}, but must be a finite number",
    "other_probability": (
        "{column} is {value}, but logs.action_probability gives every row another. Remove that "
        "setting to use the logged values, or the column if they are placeholders"
    ),
    "bad_density": (
        "{column} is {value}, but a density is above 0 and finite. "
        "If the column holds log-probabilities, log exp() of them instead"
    ),
    "bad_distribution": (
        "{column} is {value}, but should hold a probability for each of possible_actions, "
        "and they should add up to 1"
    ),
    "bad_weight": (
        "{column} is {value}, but a sampling weight is above 0 and finite: 10 if one such row "
        "in ten was kept"
    ),
    "varying_weight": (
        "{column} is {value}, but the episode's previous row has another weight. Episodes are "
        "sampled whole, so give all rows of one the same weight"
    ),
    "mixed_actions": (
        "{column} is {value}, but elsewhere an action is a map of features or a vector. "
        "Use either names or maps, in action and possible_actions alike"
    ),
    "action_not_possible": (
        "the {column} {value} is not among possible_actions. List it there, spelled the same way, "
        "or allow it in the mask"
    ),
    "bad_possible_actions": "{column} is {value}, with an empty or a repeated item. Remove it",
    "bad_mask": "{column} does not have one item for each candidate. Make their lengths equal",
    "bad_action_index": (
        "{column} is {value}, which is not the action's index in possible_actions, counted from 0"
    ),
    "missing_action": (
        "{column} is empty. Only an episode's last row may lack one, to carry the final state"
    ),
    "conflicting_rows": (
        "{value} is a different row with the same mdp_id and sequence_number. Remove one of "
        "them, or use a column that tells them apart as the sequence_number"
    ),
    "conflicting_decisions": (
        "{value} is a different row with the same decision_id, and one id is one decision. Remove "
        "one of them, give each decision its own id, or rename the column if it is no id"
    ),
    "after_terminal": (
        "it follows a row whose {column} is true. Give a new episode a new mdp_id, or mend that row"
    ),
}


def record(sql: Dialect, check: Check, column: str, value: str = "NULL") -> str:
    """SQL for the text that stands for a failed check: its name, the column and the value."""
    shown = f"coalesce(substr(CAST({value} AS STRING), 1, 100), '')"
    return f"({sql.text(check + SEPARATOR + column + SEPARATOR)} || {shown})"


def explain(check: str, column: str, value: str, logs: Logs | None = None) -> str:
    """The cause and the mend. `column` is a role, or a feature as role.name.

    A setting that `logs` already has is not advised.
    """
    logs = logs or Logs()
    match check:
        case "unreadable":
            return _unreadable(column, value)
        case "bad_probability":
            return _bad_probability(column, value, logs)
        case "not_a_number":
            return _not_a_number(column, value, logs)
        case "bad_distribution" if value == UNLISTED:
            return f"{column} is {value}, which needs the actions' names in possible_actions"
        case "bad_json":
            return _bad_json(column, value)
        case "bad_ids":
            return (
                f'{column} is {value!r}, but should be a list of ids, such as [] or ["a", "b"]. '
                "If the feature is a category, set its type to text in logs.feature_types"
            )
        case "bad_vector":
            return _bad_vector(column, *value.split("/"))
        case "conflicting_rows" | "conflicting_decisions":
            return _TEXTS[check].format(value=value)
    empty = "empty or NaN" if check == "not_finite" else "empty"
    return _TEXTS[check].format(column=column, value=repr(value) if value else empty)


def _unreadable(format_name: str, line: str) -> str:
    if format_name == "csv":
        return (
            f"the row {line!r} does not have as many cells as the header. Mend or remove it; "
            "a cell that holds the separator or a line break needs quotes"
        )
    return (
        f"{line!r} is not one JSON object, in UTF-8 and with no key twice. Mend or remove the line"
    )


def _bad_json(column: str, value: str) -> str:
    if " ... " in value:
        return (
            f"{column} is {value!r}, an array that NumPy shortened when it printed it. "
            "Save it as a list, with tolist(), or save the table as Parquet"
        )
    text = (
        f"{column} is {value!r}, which is not the map or the list that it should be. Write a map "
        'as {"a": 1}, with no key twice, and a list as [0.5, 2] or, of candidates, ["a", "b"]'
    )
    role = column.split(" ", maxsplit=1)[0]
    if role in ("state_features", "next_state_features") and value[:1] not in ("[", "{"):
        text += f". For a flat table, make columns.{role} a list of names, even if of only one"
    return text


def _bad_vector(column: str, length: str, usual: str) -> str:
    cause = f"{column} is a list of {length} numbers, but of {usual} in most rows"
    if column.startswith(("action", "next_action")):
        return f"{cause}. {SLATES.rstrip('.')}"
    return (
        f"{cause}. A vector has one length throughout. If these are lists of ids, set "
        f"logs.feature_types.{column.partition('.')[2]}=ids"
    )


def _bad_probability(column: str, value: str, logs: Logs) -> str:
    try:
        number = float(value.rstrip("% "))
    except ValueError:
        return _not_a_number(column, value, logs)
    cause = f"{column} is {value}, but a probability is above 0 and at most 1"
    if number < 0:
        return f"{cause}. If the column holds log-probabilities, log exp() of them instead"
    if number == 0:
        return f"{cause}. Log more digits if it was rounded, or exp() of a log-probability"
    if number <= 100:
        return f"{cause}. If the column holds percentages, divide them by 100"
    return f"{cause}. Leave it empty where it is not known"


def _not_a_number(column: str, value: str, logs: Logs) -> str:
    role, _, feature = column.partition(".")
    if " ... " in value:
        return _bad_json(column, value)
    if value[:1] in ("[", "{"):
        if not feature:
            return f"{column} is {value!r}, but should be one number, for the row's one action"
        return (
            f"{column} is {value!r}, but a feature is one value, or in every row a map or a list "
            "of numbers. Give each item its own name"
        )
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", value) and not logs.decimal:
        return (
            f"{column} is {value!r}, and the column does not show whether that is a decimal mark "
            "or sets thousands apart. Set logs.decimal to point or comma"
        )
    cause = "where a number is expected"
    if re.fullmatch(r"[-+]?\d[\d., ]*[.,]\d+", value):
        others = f"logs.decimal={logs.decimal}" if logs.decimal else "the column's other numbers"
        cause = f"whose decimal mark does not agree with {others}"
    mend = "Mend the value, or leave it empty"
    if role in ("reward", "weight") or role.startswith(("reward ", "weight ")):
        mend = "Mend the value"
    if feature and role != "metrics" and feature not in logs.feature_types:
        mend += f"; if the feature holds categories, set logs.feature_types.{feature}=text"
    return f"{column} is {value!r}, {cause}. {mend}"


def similar_actions(actions: Iterable[str]) -> Iterator[str]:
    """A warning if actions differ only in case, in spaces around them, or as 1 and 1.0 do."""
    alike = defaultdict(list)
    for action in actions:
        alike[re.sub(r"^(-?\d+)\.0+$", r"\1", action.strip().casefold())].append(action)
    groups = [" and ".join(map(repr, names)) for names in alike.values() if len(names) > 1]
    if groups:
        yield (
            f"These are read as different actions: {'; '.join(groups[:3])}. "
            "If they are the same, spell them alike."
        )

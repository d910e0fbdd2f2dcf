"""The checks that a row can fail: how SQL records one, and what the user is told."""

from typing import Literal

from reagent_lite.timeline.limits import MAX_NESTING
from reagent_lite.timeline.sql import Dialect

Check = Literal[
    "unreadable",
    "missing_value",
    "bad_sequence_number",
    "bad_time",
    "bad_json",
    "too_deep",
    "not_a_number",
    "not_a_boolean",
    "not_finite",
    "bad_probability",
    "bad_density",
    "bad_distribution",
    "mixed_actions",
    "action_not_possible",
    "bad_possible_actions",
    "bad_action_index",
    "missing_action",
    "conflicting_rows",
    "after_terminal",
]
SEPARATOR = "\x1f"

_TEXTS: dict[str, str] = {
    "missing_value": "{column} is empty. Fill it in, or remove the row",
    "bad_sequence_number": "{column} is {value}, but the column holds integers or else times",
    "bad_time": "{column} is {value}, which is no date or time. Write it as 2024-01-31T12:00:00Z",
    "too_deep": f"{{column}} is nested deeper than the limit of {MAX_NESTING}. Leave it out",
    "not_a_boolean": "{column} is {value}, but should be true or false",
    "not_finite": "{column} is {value}, but must be a finite number",
    "bad_density": (
        "{column} is {value}, but a density is above 0 and finite. "
        "If the column holds log-probabilities, log exp() of them instead"
    ),
    "bad_distribution": (
        "{column} is {value}, but should hold a probability for each of possible_actions, "
        "and they should add up to 1"
    ),
    "mixed_actions": (
        "{column} is {value}, but elsewhere an action is a map of features. "
        "Use either names or maps, in action and possible_actions alike"
    ),
    "action_not_possible": (
        "the {column} {value} is not among possible_actions. List it there, spelled the same way"
    ),
    "bad_possible_actions": "{column} is {value}, with an empty or a repeated item. Remove it",
    "bad_action_index": (
        "{column} is {value}, which is not the action's place in possible_actions, counted from 0"
    ),
    "missing_action": (
        "{column} is empty. Only an episode's last row may lack one, to carry the final state"
    ),
    "conflicting_rows": (
        "{value} is a different row with the same mdp_id and sequence_number. Remove one of "
        "them, or set columns.sequence_number to a column that tells them apart"
    ),
    "after_terminal": (
        "it follows a row whose {column} is true. Give a new episode a new mdp_id, or mend that row"
    ),
}


def record(sql: Dialect, check: Check, column: str, value: str = "NULL") -> str:
    """SQL for the text that stands for a failed check: its name, the column and the value."""
    shown = f"coalesce(substr(CAST({value} AS STRING), 1, 100), '')"
    return f"({sql.text(check + SEPARATOR + column + SEPARATOR)} || {shown})"


def explain(check: str, column: str, value: str) -> str:
    """The cause and the mend. `column` is a role, or a feature as role.name."""
    if check == "unreadable":
        return _unreadable(column, value)
    if check == "bad_probability":
        return _bad_probability(column, value)
    if check == "not_a_number":
        return _not_a_number(column, value)
    if check == "bad_json":
        flat = ", or for a flat table set columns.{0} to a list of names" * ("state" in column)
        return (
            f"{column} is {value!r}, which is not the JSON that it should be. Write a map as "
            f'{{"a": 1}}, with no key twice, and a list as ["a", "b"]{flat.format(column)}'
        )
    shown = value if check == "conflicting_rows" else repr(value) if value else "empty"
    return _TEXTS[check].format(column=column, value=shown)


def _unreadable(format_name: str, line: str) -> str:
    if format_name == "csv":
        return (
            f"the row {line!r} does not have as many cells as the header. Mend or remove it; "
            "a cell that holds the separator or a line break needs quotes"
        )
    return (
        f"{line!r} is not one JSON object, in UTF-8 and with no key twice. Mend or remove the line"
    )


def _bad_probability(column: str, value: str) -> str:
    try:
        number = float(value.rstrip("% "))
    except ValueError:
        return _not_a_number(column, value)
    cause = f"{column} is {value}, but a probability is above 0 and at most 1"
    if number < 0:
        return f"{cause}. If the column holds log-probabilities, log exp() of them instead"
    if number == 0:
        return f"{cause}. Log more digits if it was rounded, or exp() of a log-probability"
    if number <= 100:
        return f"{cause}. If the column holds percentages, divide them by 100"
    return f"{cause}. Leave it empty where it is not known"


def _not_a_number(column: str, value: str) -> str:
    role, _, feature = column.partition(".")
    if value[:1] in ("[", "{"):
        return f"{column} is {value!r}, but a feature is one value. Give each item its own name"
    if any(mark in value for mark in ",.") and not value.strip("+-0123456789,. "):
        return (
            f"{column} is {value!r}, whose decimal mark is unclear or differs from the other "
            "numbers'. Set logs.decimal to point or comma"
        )
    mend = "Mend the value, or leave it empty"
    if feature and role != "metrics":
        mend += f"; if the feature holds categories, set logs.feature_types.{feature}=text"
    return f"{column} is {value!r}, where a number is expected. {mend}"

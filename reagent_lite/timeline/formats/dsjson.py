"""Vowpal Wabbit's dsjson, which has one contextual bandit event a line.

An event's context `c` holds the shared features and, in `_multi`, those of each candidate. `a`
ranks the candidates by their number from 1, with the chosen one first, and `p` gives their
probabilities in that order. The meaning of the keys is that of Vowpal Wabbit's own parser,
vowpalwabbit/json_parser/src/parse_example_json.cc.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from reagent_lite.errors import InputError
from reagent_lite.settings import Settings
from reagent_lite.timeline.formats.converted import Converted, in_blocks
from reagent_lite.timeline.ingest.files import MAX_LINE_BYTES, LogFile, decompressed

Event = dict[str, Any]

_CONTEXT = re.compile(rb'"c"\s*:\s*\{')
_LABEL = re.compile(rb'"(_label_cost|_label_ca|_labelIndex|_outcomes|_multi)"\s*:', re.IGNORECASE)
# Without these words in it, a line is neither left out nor down-sampled, and need not be parsed.
_SPECIAL = re.compile(rb'"(_skipLearn|pdrop)"')
_WEIGHT = "weight"


def is_dsjson(head: bytes) -> bool:
    has_our_names = re.match(rb'[^\n]*"(state_features|mdp_id)"', head)
    looks_alike = head.startswith(b"{") and _CONTEXT.search(head) and _LABEL.search(head)
    return bool(looks_alike) and not has_our_names


def convert(file: LogFile, settings: Settings) -> Converted:
    left_out, down_sampled = set(), False
    for number, line in _numbered_lines(file):
        if _SPECIAL.search(line) or not _CONTEXT.search(line):
            event = _parse(line)
            if event is not None and (event.get("_skipLearn") or "c" not in event):
                left_out.add(number)
            elif event is not None and event.get("pdrop"):
                down_sampled = True

    def decisions() -> Iterator[tuple[int, bytes]]:
        return ((number, line) for number, line in _numbered_lines(file) if number not in left_out)

    def rows() -> Iterator[bytes]:
        for number, line in decisions():
            where = f"{file.label}, line {number}"
            try:
                yield _convert_line(line, where)
            except _BadEvent as error:
                if settings.logs.bad_episodes == "stop":
                    raise InputError(
                        f"{where}: {error}. To leave out such events and go on, set "
                        "logs.bad_episodes=set_aside."
                    ) from error
                yield str(error).encode()  # not JSON, so it is set aside as unreadable

    def locate(row: int) -> str:
        number, _ = next(itertools.islice(decisions(), row - 1, None))
        return f"{file.label}, line {number}"

    warnings = []
    if left_out:
        warnings.append(
            f"{file.label}: {len(left_out):,} lines are left out, as in Vowpal Wabbit, since they "
            f"have _skipLearn or hold no decision. The first is line {min(left_out)}."
        )
    weight = _WEIGHT if down_sampled else None
    return Converted(locate, lines=lambda: in_blocks(rows()), warnings=warnings, weight=weight)


class _BadEvent(Exception):
    """A line that cannot be made into a row."""


def _numbered_lines(file: LogFile) -> Iterator[tuple[int, bytes]]:
    with file.reading() as raw:
        stream = decompressed(raw)
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES + 1), b""), 1):
            if len(line) > MAX_LINE_BYTES:
                raise InputError(
                    f"{file.label}, line {number}: the line is longer than the limit of "
                    f"{MAX_LINE_BYTES >> 20} MiB. dsjson holds one event a line."
                )
            if line.strip():
                yield number, line


def _parse(line: bytes) -> Event | None:
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return event if isinstance(event, dict) else None


def _convert_line(line: bytes, where: str) -> bytes:
    event = _parse(line)
    if event is None or not isinstance(event.get("c"), dict):
        raise _BadEvent("the line is not a JSON object with a context in `c`")
    if "_outcomes" in event or "_slots" in event["c"]:
        raise InputError(
            f"{where}: the event has slots (a slate, or a conditional contextual bandit). Slates "
            "are not supported: a decision is one action."
        )
    try:
        return json.dumps(_row(event, where)).encode()
    except (TypeError, AttributeError, RecursionError) as error:
        raise _BadEvent(f"a value has the wrong type for dsjson ({error})") from error


def _row(event: Event, where: str) -> Event:
    label = _label(event)
    cost, chance_of_drop = label.get("cost"), event.get("pdrop") or 0
    if not 0 <= chance_of_drop < 1:
        raise _BadEvent(f"pdrop is {chance_of_drop}, but must be at least 0 and below 1")
    row = {
        "mdp_id": event.get("EventId") or where,
        "sequence_number": 0,
        "terminal": True,
        "decision_id": event.get("EventId"),
        "timestamp": event.get("Timestamp"),
        "model_version": (event.get("VWState") or {}).get("m"),
        "state_features": _features(event["c"]),
        "reward": 0 - cost if isinstance(cost, int | float) else cost,  # -cost would give -0.0
        _WEIGHT: 1 / (1 - chance_of_drop),
    }
    if "_label_ca" in event:
        action = {"action": label.get("action")}
        return row | {"action": action, "action_probability": label.get("pdf_value")}
    return row | _choice(event, label)


def _label(event: Event) -> Event:
    """The label's fields in lower case, from `_label_NAME` keys or from an object."""
    nested = event.get("_label_ca") or event.get("_label") or {}
    flat = {key.removeprefix("_label_"): event[key] for key in event if key.startswith("_label_")}
    return {key.lower(): value for key, value in (flat | nested).items()}


def _choice(event: Event, label: Event) -> Event:
    """The action, the candidates and their probabilities, in the order of `_multi`."""
    ranking, chances = (_as_list(event.get(key)) for key in ("a", "p"))
    if len(ranking) != len(chances):
        raise _BadEvent(f"`a` has {len(ranking)} actions, but `p` has {len(chances)} probabilities")
    chance_of = dict(zip(ranking, chances, strict=True))
    candidates: dict[int, Event | str]
    if multi := event["c"].get("_multi"):
        # A tag is no feature, but it is all that tells candidates without features apart.
        candidates = {
            number: _features(candidate) or {"_tag": str(candidate.get("_tag", number))}
            for number, candidate in enumerate(multi, 1)
        }
    else:
        candidates = {number: str(number) for number in sorted(ranking)}

    index = event.get("_labelIndex")
    chosen: Any = label.get("action") if index is None else index + 1
    if label.get("action", chosen) != chosen:
        raise _BadEvent(
            f"_label_Action is {label['action']} and _labelIndex is {index}, but they should name "
            "one action, counted from 1 and from 0"
        )
    if chosen is None and ranking:
        chosen = ranking[0]
    for number in (chosen, *ranking):
        if number not in candidates:
            raise _BadEvent(f"action {number} is not among the {len(candidates)} candidates")

    # Some logs keep only the top of the ranking, and then the distribution is not known.
    is_complete = len(ranking) == len(candidates)
    return {
        "action": candidates[chosen],
        "action_index": list(candidates).index(chosen),
        "action_probability": label.get("probability", chance_of.get(chosen)),
        "possible_actions": list(candidates.values()),
        "action_probabilities": [chance_of.get(n, 0) for n in candidates] if is_complete else None,
    }


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _features(namespace: Event, prefix: str = "") -> Event:
    """The features of a namespace and of those inside it, by dotted name."""
    features: Event = {}
    for key, value in namespace.items():
        if key == "_text":
            for word in value.split():
                name = f"{prefix}_text.{word}"
                features[name] = features.get(name, 0) + 1
        elif key.startswith("_"):
            continue
        elif isinstance(value, dict):
            features |= _features(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            for index, item in enumerate(value):
                # Objects in a list add to the list's namespace, and numbers are a vector.
                part = item if isinstance(item, dict) else {str(index): item}
                features |= _features(part, f"{prefix}{key}.")
        else:
            features[prefix + key] = value
    return features

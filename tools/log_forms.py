"""One small log for each form of file, and each setting, that docs/logs.md promises."""

import bz2
import csv
import gzip
import io
import json
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq


@dataclass
class Form:
    """Files by name. Those under `late/` are the feedback, and the rest are the logs."""

    files: dict[str, str | bytes]
    settings: dict[str, object] = field(default_factory=dict)


def jsonl(rows: list[dict]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def names_in(rows: list[dict]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def delimited(rows: list[dict], **options: object) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, names_in(rows), lineterminator="\n", **options)
    writer.writeheader()
    for row in rows:
        nested = {name: value for name, value in row.items() if isinstance(value, dict | list)}
        writer.writerow(row | {name: json.dumps(value) for name, value in nested.items()})
    return text.getvalue()


def parquet(rows: list[dict], **types: pa.DataType) -> bytes:
    columns = {
        name: pa.array([row.get(name) for row in rows], types.get(name)) for name in names_in(rows)
    }
    stream = io.BytesIO()
    pq.write_table(pa.table(columns), stream)
    return stream.getvalue()


def steps(**columns: list) -> list[dict]:
    """One episode that has these columns beside the required ones."""
    length = len(next(iter(columns.values())))
    has_state = any(name.startswith("state") for name in columns)
    return [
        {"mdp_id": "e", "sequence_number": step, "action": "ab"[step % 2], "reward": step}
        | ({} if has_state else {"state_features.x": step + 0.5})
        | {name: values[step] for name, values in columns.items()}
        for step in range(length)
    ]


def features(**values: list) -> list[dict]:
    return steps(**{f"state_features.{name}": column for name, column in values.items()})


def as_csv(rows: list[dict], settings: dict | None = None, **options: object) -> Form:
    return Form({"logs.csv": delimited(rows, **options)}, settings or {})


def as_jsonl(rows: list[dict], settings: dict | None = None) -> Form:
    return Form({"logs.jsonl": jsonl(rows)}, settings or {})


def with_feedback(rows: list[dict], late: dict, settings: dict | None = None) -> Form:
    files = {f"late/{name}": content for name, content in late.items()}
    return Form({"logs.jsonl": jsonl(rows)} | files, settings or {})


def at(minute: int) -> str:
    return f"2024-01-01T00:{minute:02}:00Z"


EVERY_COLUMN = steps(
    state_features=[{"x": 0.1, "on": True, "city": "Köln"}, {"x": -1e-7}, {"x": 1e21}],
    action_probability=[0.25, 0.5, 1 / 3],
    possible_actions=[["b", "a"], ["a", "b"], ["a", "b", "c"]],
    action_index=[1, 1, 0],
    action_probabilities=[[0.75, 0.25], [0.5, 0.5], [1 / 3] * 3],
    terminal=[False, False, False],
    next_state_features=[None, None, {"x": 9.0, "on": False}],
    metrics=[{"click": 1, "cost": 0.25}, {"click": 0}, None],
    unit_id=["u1"] * 3,
    model_version=["v1", "v1", "v2"],
    decision_id=["d0", "d1", "d2"],
    timestamp=[at(0), at(1), at(30)],
    ds=["2024-01-01"] * 3,
    note=['say "hi", twice', "two\nlines", None],
    score=[1.5, 2, None],
)
PLAIN = features(x=[1.5, 2.5, 3.5], city=["Zürich", "São Paulo", "Köln"])
DECISIONS = [
    {name: value for name, value in row.items() if name != "reward"}
    for row in steps(decision_id=["d0", "d1", "d2"], timestamp=[at(0), at(10), at(20)])
]
LATE = [
    {"decision_id": "d0", "feedback_id": "click", "reward": 1.5, "timestamp": at(1)},
    {"decision_id": "d0", "feedback_id": "purchase", "reward": 10, "timestamp": at(25)},
    {"decision_id": "d1", "feedback_id": "click", "reward": 2, "timestamp": at(12)},
]
CANDIDATES = [{"price": 1.5, "brand": "x"}, {"price": 2}]
BANDIT = [{"age": 30 + n % 2, "item": n % 3, "click": n % 2, "p": 0.25} for n in range(12)]
BANDIT_COLUMNS = {"state_features": ["age"], "action": "item", "reward": "click"}
ONE_STEP = {"one_step": True, "columns": BANDIT_COLUMNS | {"action_probability": "p"}}
EPOCH = 1_706_700_000
MAP = pa.map_(pa.string(), pa.float64())

FORMS = {
    "every column in csv": as_csv(EVERY_COLUMN),
    "every column in json lines": as_jsonl(EVERY_COLUMN),
    "every column in parquet": Form({"logs.parquet": parquet(EVERY_COLUMN)}),
    "every format and compression in one folder": Form(
        {
            "a.jsonl.gz": gzip.compress(jsonl(PLAIN[:1]).encode(), mtime=0),
            "b.ndjson.bz2": bz2.compress(jsonl(PLAIN[1:2]).encode()),
            "c.json.zst": pa.compress(jsonl(PLAIN[2:]).encode(), "zstd", asbytes=True),
            "d.tsv": delimited([PLAIN[0] | {"mdp_id": "f"}], delimiter="\t"),
            "part-00000": delimited([PLAIN[0] | {"mdp_id": "g"}]),
            "000000_0": parquet([PLAIN[0] | {"mdp_id": "h"}]),
            "empty.csv": "",
            ".hidden.csv": "not a log",
        }
    ),
    "two levels of partitions": Form(
        {
            "ds=2024-01-30/region=EU/part-0.csv": delimited(PLAIN[:2]),
            "ds=2024-01-31/region=North%20America/part-0.csv": delimited(PLAIN[2:]),
        },
        {"columns.state_features": ["state_features.x", "region"]},
    ),
    "bars": as_csv(PLAIN, delimiter="|"),
    "a stated delimiter": as_csv(PLAIN, {"logs.delimiter": "^"}, delimiter="^"),
    "a stated encoding": Form(
        {"logs.csv": delimited(features(city=["Москва", "Казань"])).encode("cp1251")},
        {"logs.encoding": "cp1251"},
    ),
    "json lines in utf-16": Form({"logs.jsonl": jsonl(PLAIN).encode("utf-16")}),
    "json lines with a bom and crlf": Form(
        {"logs.json": "\ufeff" + jsonl(PLAIN).replace("\n", "\r\n\r\n").rstrip()}
    ),
    "spaces between thousands": as_csv(
        steps(reward=["1 234,5", "-2\u00a0000,25", "3"], state=[{"x": 1}] * 3), delimiter=";"
    ),
    "spellings of numbers": as_csv(features(x=["1e3", "+2", "-.5", "5.", "1.5E-2", "-0"])),
    "spellings of booleans": as_csv(
        features(a=["TRUE", "false", "True"], b=["Yes", "NO", ""], c=["1", "0", "1"])
    ),
    "spellings of missing": as_csv(
        features(
            x=["1", "2", "", "NA", "N/A", "NULL", "NaN", "\\N"],
            city=["Oslo", "Bern", "", "NA", "N/A", "NULL", "NaN", "\\N"],
        )
    ),
    "missing words are categories in json": as_jsonl(features(city=["Oslo", "NULL", "N/A", None])),
    "a stated missing word": as_csv(features(city=["Oslo", "?", "NULL"]), {"logs.missing": ["?"]}),
    "stated feature types": as_jsonl(
        features(tier=["1", "2"], store=[12, 7], flag=[1, 0]),
        {"logs.feature_types": {"tier": "number", "store": "text", "flag": "boolean"}},
    ),
    "numbers as strings in parquet": Form(
        {"logs.parquet": parquet(features(tier=["1", "2"], score=["0.5", "1.25"]))}
    ),
    "dates alone": as_csv(steps(timestamp=["2024/01/30", "31.01.2024", "1 Feb 2024"])),
    "dates as digits": as_csv(steps(timestamp=["20240130", "20240131"], ds=[20240130, 20240131])),
    "a stated month first": as_csv(
        steps(sequence_number=["01/02/2024", "01/03/2024"]), {"logs.date_order": "month_first"}
    ),
    "epoch seconds to nanoseconds": as_csv(
        steps(timestamp=[EPOCH, (EPOCH + 1) * 10**3, (EPOCH + 2) * 10**6, (EPOCH + 3) * 10**9]),
        {"logs.time_diff_from": "timestamp"},
    ),
    "parquet's times and small types": Form(
        {
            "logs.parquet": parquet(
                steps(
                    timestamp=[datetime(2024, 1, 31, hour, tzinfo=UTC) for hour in (1, 2)],
                    sequence_number=[date(2024, 1, 30), date(2024, 1, 31)],
                    state=[{"n": 1, "price": Decimal("1.25")}, {"n": 2, "price": None}],
                    action=[7, 12],
                    extra=[[1, 2], []],
                ),
                timestamp=pa.timestamp("ms"),
                action=pa.uint8(),
            )
        }
    ),
    "parquet maps of candidates": Form(
        {
            "logs.parquet": parquet(
                steps(
                    state_features=[{"x": 1.0}, {"y": 2.0}],
                    action=[{"price": 1.0}, {"price": 2.0}],
                    possible_actions=[[{"price": 1.0}, {"price": 2.0}]] * 2,
                    metrics=[{"m": 1.0}, {}],
                ),
                state_features=MAP,
                action=MAP,
                possible_actions=pa.list_(MAP),
                metrics=MAP,
            )
        }
    ),
    "a continuous action": as_jsonl(
        steps(action=[{"bid": 0.5, "cap": -2}, {"bid": 1, "cap": 3}], propensity=[2.5, 0.1])
    ),
    "flat columns of a continuous action": as_csv(
        [
            {name: value for name, value in row.items() if name != "action"}
            for row in steps(**{"action.bid": [0.5, 1.5], "metrics.cost": [1, 2]})
        ]
    ),
    "booleans as actions": as_jsonl(steps(action=[True, False])),
    "the next state as a suffix": as_csv(
        steps(age=[30, 31], age_next=[31, 32], terminal=["no", "no"], views=[1, 2]),
        {
            "columns": {
                "state_features": ["age"],
                "next_state_features": ["*_next"],
                "metrics": ["views"],
            }
        },
    ),
    "one step by position across files": Form(
        {
            "a.csv": delimited(BANDIT),
            "b.jsonl": jsonl(BANDIT[:3]),
            "c.parquet": parquet(BANDIT[:2]),
        },
        ONE_STEP,
    ),
    "one step with candidates": as_csv(
        [
            {
                "state": {"n": n},
                "action": CANDIDATES[n % 2],
                "possible_actions": CANDIDATES,
                "reward": n,
            }
            for n in range(4)
        ],
        {"one_step": True},
    ),
    "one step with decision ids": as_csv(
        [row | {"decision_id": f"d{n}"} for n, row in enumerate(BANDIT)], ONE_STEP
    ),
    "one step with feedback": with_feedback(
        DECISIONS, {"a.jsonl": jsonl(LATE)}, {"one_step": True}
    ),
    "feedback in csv and parquet": with_feedback(
        DECISIONS, {"a.csv": delimited(LATE[:2], delimiter=";"), "b.parquet": parquet(LATE[2:])}
    ),
    "feedback replaces a logged reward": with_feedback(
        [row | {"reward": 7} for row in DECISIONS], {"a.jsonl": jsonl(LATE)}
    ),
    "feedback that ends the episode": with_feedback(
        DECISIONS, {"a.jsonl": jsonl([*LATE[:2], LATE[2] | {"terminal": True}])}
    ),
    "feedback in a window": with_feedback(
        DECISIONS,
        {"a.csv": delimited(LATE)},
        {"feedback": {"window": "12m", "default_reward": -0.5}},
    ),
    "feedback of metrics that add up": with_feedback(
        DECISIONS,
        {
            "a.csv": "decision_id,feedback_id,metrics.click,metrics.cost\n"
            "d0,one,1,0.5\nd0,two,1,\nd2,one,,4\n"
        },
        {"reward.weights": {"click": 2, "cost": -0.25}},
    ),
    "every ending rule but the assumed one": as_jsonl(
        [
            *steps(mdp_id=["ended"] * 3, terminal=[None, None, True]),
            *steps(mdp_id=["long"] * 3),
            *steps(mdp_id=["idle"] * 2, terminal=[False, False]),
            *steps(mdp_id=["going"] * 2, terminal=[False, False], sequence_number=[90, 99]),
        ],
        {"episodes": {"max_steps": 3, "idle_timeout": 50}},
    ),
    "bad lines of csv set aside": Form(
        {"logs.csv": delimited(PLAIN) + "f,0,a,much,1,Oslo\nf,1,a,1,1,Oslo\n,0,a,1,1,Oslo\ng,0\n"},
        {"logs.bad_episodes": "set_aside"},
    ),
    "a wide map whose keys change": Form(
        {
            "logs.parquet": parquet(
                steps(state=[{f"f{n + step}": float(n) for n in range(101)} for step in range(2)]),
                state=MAP,
            )
        }
    ),
}

"""A setting that a message advises exists, is not set already, and gives the right result."""

import re
from dataclasses import dataclass, field

import pytest

import reagent_lite as rl
from tests.timeline.logs import as_csv, column, row

SETTING = re.compile(r"\b(?:columns|logs|episodes|feedback|reward)\.[a-z_]+\b|\bone_step\b")
FILE_SUFFIXES = (".csv", ".jsonl", ".parquet")
ONE_STEP = {"one_step": True}
BANDIT = "state_features.x,action,reward\n"


@dataclass
class Case:
    logs: str | bytes
    settings: dict
    advice: dict
    """The settings that mend it. The message must name each."""
    rewards: list
    never: list = field(default_factory=list)
    """Settings that would load these logs wrongly."""
    feedback: list | None = None


def renamed(old, new, **others):
    return as_csv([row("e", 0, **others)]).replace(old, new, 1)


CASES = {
    "no ids": Case(BANDIT + "1,a,2\n", {}, ONE_STEP, [2]),
    "flags and no ids": Case(
        "state_features.x,action,reward,terminal\n1,a,2,0\n1,a,3,1\n",
        {},
        {"episodes.from_flags": True},
        [2, 3],
        never=["one_step"],
    ),
    "named flags and no ids": Case(
        "state_features.x,action,reward,dones\n1,a,2,0\n1,a,3,1\n",
        {"columns.terminal": "dones"},
        {"episodes.from_flags": True},
        [2, 3],
        never=["one_step"],
    ),
    "from flags without a flag": Case(
        "state_features.x,action,reward,over\n1,a,2,1\n",
        {"episodes.from_flags": True},
        {"columns.terminal": "over"},
        [2],
    ),
    "episodes and no order": Case(
        "mdp_id,turn,state_features.x,action,reward\ne,1,1,a,3\ne,0,1,a,2\n",
        {},
        {"columns.sequence_number": "turn"},
        [2, 3],
    ),
    "another name": Case(renamed("reward", "paid"), {}, {"columns.reward": "paid"}, [1]),
    "no features": Case("action,reward\na,2\n", ONE_STEP, {"columns.state_features": []}, [2]),
    "empty features": Case(
        as_csv([row("e", 0, state_features={})]), {}, {"columns.state_features": []}, [1]
    ),
    "an unclear mark": Case(BANDIT + '1,a,"1,234"\n', ONE_STEP, {"logs.decimal": "comma"}, [1.234]),
    "an unclear date": Case(
        as_csv([row("e", "01/02/2024", reward=2), row("e", "02/01/2024", reward=3)]),
        {},
        {"logs.date_order": "day_first"},
        [3, 2],
    ),
    "an unclear date as a feature": Case(
        BANDIT + "01/02/2024,a,2\n", ONE_STEP, {"logs.date_order": "day_first"}, [2]
    ),
    "codes among numbers": Case(
        BANDIT + "1,a,1\n2,a,2\n3+,a,3\n", ONE_STEP, {"logs.feature_types.x": "text"}, [1, 2, 3]
    ),
    "a bad row": Case(
        BANDIT + "1,a,2\n1,a,much\n", ONE_STEP, {"logs.bad_episodes": "set_aside"}, [2]
    ),
    "metrics and no reward": Case(
        "state_features.x,action,metrics.click\n1,a,2\n",
        ONE_STEP,
        {"reward.weights": {"click": 3}},
        [6],
    ),
    "feedback by another key": Case(
        as_csv([row("e", 0, request="d")]),
        {},
        {"columns.decision_id": "request"},
        [5],
        feedback=[{"request": "d", "reward": 5}],
    ),
}


def advised(message):
    return {name for name in SETTING.findall(message) if not name.endswith(FILE_SUFFIXES)}


def assert_all_exist(names):
    sections = rl.Settings().model_dump()
    for name in names - {"one_step"}:
        section, key = name.split(".")
        assert key in sections[section], name


@pytest.mark.parametrize("name", CASES)
def test_following_the_advice_gives_the_right_rows(build, refusal, name):
    case = CASES[name]
    given = {"name": "logs.csv", "feedback": case.feedback}
    message = refusal(case.logs, case.settings, **given)
    assert_all_exist(advised(message))
    assert all(setting in message for setting in case.advice), message
    assert not any(setting in message for setting in case.never), message
    found, _ = build(case.logs, case.settings | case.advice, **given)
    assert column(found, "reward") == case.rewards


ALREADY_SET = {
    "logs.decimal": (BANDIT + "1,a,1.2.3\n", "point"),
    "logs.encoding": (BANDIT.encode() + b"\xff,a,1\n", "utf-8"),
    "logs.bad_episodes": (BANDIT + "1,a,much\n", "set_aside"),
    "logs.date_order": ("timestamp," + BANDIT + "01/31/2024,1,a,1\n", "day_first"),
    "logs.feature_types.x": (BANDIT + "1,a,1\nmany,a,1\n", "boolean"),
    "one_step": ("state_features.x,reward\n1,1\n", True),
}


@pytest.mark.parametrize("setting", ALREADY_SET)
def test_no_message_advises_what_is_already_set(refusal, setting):
    logs, value = ALREADY_SET[setting]
    message = refusal(logs, ONE_STEP | {setting: value}, name="logs.csv")
    assert_all_exist(advised(message))
    assert not re.search(rf"[Ss]et {setting}(\.$|={value}| to .*{value})", message), message


def test_one_step_does_not_overrule_flags_in_silence(build):
    logs = "state_features.x,action,reward,terminal\n1,a,2,0\n1,a,3,1\n"
    _, manifest = build(logs, ONE_STEP, name="logs.csv")
    assert any("episodes.from_flags" in warning for warning in manifest.warnings)

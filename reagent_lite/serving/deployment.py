"""The deployment file, and the rule that assigns a unit to an arm."""

import difflib
import shutil
from collections.abc import Mapping
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import Field, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails

from reagent_lite.data.values import EMPTY_TEXT
from reagent_lite.errors import InputError
from reagent_lite.output import PathLike, atomic_file
from reagent_lite.serving.schemas import MAX_CANDIDATES, MAX_NAME, MAX_NUMBER
from reagent_lite.settings.base import Section
from reagent_lite.settings.load import read_yaml

ArmName = Literal["control", "candidate"]

CALLER = "caller"
"""The `model_version` of a decision that the caller's own `default_action` made."""
MAX_SHADOWS = 8
MAX_MISSING = 0.5
"""The default of `max_missing`, and its value for a bundle that is served without a deployment."""

_Share = Annotated[float, Field(ge=0, le=1)]
_Path = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
_Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME)]
_Bound = Annotated[float, Field(ge=-MAX_NUMBER, le=MAX_NUMBER)]


class Arm(Section):
    """What decides for the units of one arm: a bundle, or the caller."""

    bundle: _Path | None = None
    """A bundle or the run that holds it, as written: relative to the deployment file."""
    caller: bool = False
    """Answer with the request's `default_action`."""
    epsilon: _Share = 0
    """For the caller: the chance of a uniform choice among the possible actions instead."""
    noise: float = Field(0, ge=0, le=100)
    """For the caller, if the action is continuous: as `policy.noise`, around `default_action`."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.caller == (self.bundle is not None):
            raise ValueError("give either `bundle: PATH` or `caller: true`")
        if self.bundle is not None and (self.epsilon or self.noise):
            raise ValueError(
                "a bundle has its own exploration, which `reagent-lite export` changes; "
                "epsilon and noise are for `caller: true`"
            )
        if self.epsilon and self.noise:
            raise ValueError("give epsilon, or noise if the action is continuous, but not both")
        return self


class CandidateArm(Arm):
    share: _Share
    """The fraction of units that it gets. The control gets the rest."""


class Arms(Section):
    control: Arm
    candidate: CandidateArm | None = None


class Deployment(Section):
    """The content of a deployment file."""

    experiment: _Name
    """Salts the assignment, and marks the logged rows."""
    arms: Arms
    shadow: list[_Path] = Field([], max_length=MAX_SHADOWS)
    """Bundles that decide and are logged, but never act."""
    ramp: list[_Share] = Field([])
    """The shares that `monitor --apply` moves through."""
    actions: list[_Name] | None = Field(None, min_length=1, max_length=MAX_CANDIDATES)
    """The discrete actions of a request without `possible_actions`; by default the bundles'."""
    action_ranges: dict[_Name, tuple[_Bound, _Bound]] | None = Field(None, min_length=1)
    """The lowest and the highest value of each part of the caller's continuous action."""
    max_missing: _Share = MAX_MISSING
    """If a larger fraction of a model's state features is missing, `default_action` answers."""

    @field_validator("shadow", "ramp", mode="before")
    @classmethod
    def _as_list(cls, given: object) -> object:
        if given is None:  # the key is there, and its entries are commented out
            return []
        return [given] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.ramp != sorted(set(self.ramp)):
            raise ValueError("each share in ramp must be above the one before")
        if self.actions and self.action_ranges:
            raise ValueError("give actions, or action_ranges if they are continuous, but not both")
        if not set(self.actions or ()).isdisjoint(EMPTY_TEXT):
            raise ValueError("an action cannot be named NaN, which logs take for a missing value")
        if self.actions and len(set(self.actions)) < len(self.actions):
            raise ValueError("list each of the actions once")
        for name, (low, high) in (self.action_ranges or {}).items():
            if low > high:
                raise ValueError(f"write action_ranges.{name} as [lowest, highest]")
        if self.action_ranges is None and any(arm.noise for arm in self.named_arms.values()):
            raise ValueError("noise needs action_ranges, such as `action_ranges: {bid: [0, 4]}`")
        return self

    @property
    def named_arms(self) -> dict[str, Arm]:
        """The control, and then the candidate if there is one."""
        return {name: arm for name, arm in self.arms if arm is not None}

    @property
    def candidate_share(self) -> float:
        """0 if there is no candidate."""
        return 0.0 if self.arms.candidate is None else self.arms.candidate.share

    def with_share(self, share: float) -> Self:
        """A copy in which the candidate, which there must be, has this share."""
        fields = self.model_dump(exclude_defaults=True)
        fields["arms"]["candidate"]["share"] = share
        return self.model_validate(fields)


def unit_hash(experiment: str, unit: str | int) -> float:
    """A number in [0, 1) that is uniform over units, and independent between experiments.

    Running experiments and stored logs depend on this rule, so it must never change.
    """
    digest = blake2b(f"{experiment}\0{unit}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def assign_arm(experiment: str, unit: str | int, candidate_share: float) -> ArmName:
    """The arm of a unit: a request's `unit_id`, else its `mdp_id`, else its `decision_id`.

    Raising the share only moves units from the control to the candidate.
    """
    return "candidate" if unit_hash(experiment, unit) < candidate_share else "control"


def bundle_path(deployment_file: PathLike, written: str) -> Path:
    """Where a path that is written in a deployment file leads. It may be a link."""
    return Path(deployment_file).resolve().parent / written


def read_deployment(path: PathLike) -> Deployment:
    """Read and check a deployment file. Its bundles are not opened. Raises `InputError`."""
    stated = read_yaml(path, "deployment")
    if not isinstance(stated, Mapping):
        raise InputError(f"{path} is not a deployment, which has the keys experiment and arms.")
    try:
        return Deployment.model_validate(stated)
    except ValidationError as error:
        # A misspelled key is also reported as a missing one, which would be of less help.
        first = min(error.errors(), key=lambda one: one["type"] != "extra_forbidden")
        raise InputError(f"{path}: {_explain(first)}") from None


def write_deployment(path: PathLike, deployment: Deployment) -> None:
    """Replace the file in one step, so that a service reads the old one or the new one.

    If only the candidate's share differs, the file keeps its comments and its layout.
    """
    with atomic_file(path) as partial:
        if not _write_share_only(Path(path), partial, deployment):
            fields = deployment.model_dump(mode="json", exclude_defaults=True)
            text = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)
            partial.write_text(text, encoding="utf-8")
        with suppress(FileNotFoundError):  # the service may run as another user
            shutil.copymode(path, partial)


def _write_share_only(old: Path, new: Path, deployment: Deployment) -> bool:
    """Copy the old file with the new share. False if that does not give the deployment."""
    try:
        text = old.read_bytes().decode()
        node: Any = yaml.compose(text, yaml.SafeLoader)
        for key in ("arms", "candidate", "share"):
            entries = node.value if isinstance(node, yaml.MappingNode) else []
            node = {str(name.value): value for name, value in entries}[key]
        before, after = text[: node.start_mark.index], text[node.end_mark.index :]
        new.write_bytes(f"{before}{deployment.candidate_share}{after}".encode())
        return read_deployment(new) == deployment
    except (FileNotFoundError, UnicodeError, yaml.YAMLError, KeyError, InputError):
        return False


def _explain(error: ErrorDetails) -> str:
    path = [str(part) for part in error["loc"]]
    key = ".".join(path)
    if error["type"] == "missing":
        return f"{key} is required."
    if key == "arms.control.share":
        return "the control gets the share that the candidate leaves. Remove arms.control.share."
    if error["type"] == "extra_forbidden":
        known = list((Deployment, Arms, CandidateArm)[len(path) - 1].model_fields)
        if nearest := difflib.get_close_matches(path[-1], known, 1):
            return f"there is no key {key}. Did you mean {nearest[0]}?"
        return f"there is no key {key}. The keys there are {', '.join(known)}."
    cause = error["msg"].removeprefix("Value error, ")
    if error["type"] == "model_type":
        cause = "it must be a map, as in `control: {bundle: runs/first}`"
    elif path[-1:] == ["share"] or path[:1] == ["ramp"]:
        cause = "write a share as a fraction from 0 to 1, such as 0.05 for 5%"
    if not isinstance(error["input"], Mapping | list):
        key = f"{key} cannot be {error['input']!r}"
    return f"{key}: {cause[0].lower()}{cause[1:]}.".removeprefix(": ")

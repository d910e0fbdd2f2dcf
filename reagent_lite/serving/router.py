"""The arms and shadows in service at one moment, and the arm that each request goes to."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reagent_lite.data.actions import ActionSpace, Continuous, Discrete, Parametric
from reagent_lite.data.schema import Feature, History, Schema
from reagent_lite.errors import InputError
from reagent_lite.serving.arms import CallerArm, ModelArm, Shadow
from reagent_lite.serving.caller import CallerPolicy, SharedActions
from reagent_lite.serving.deployment import Deployment, assign_arm
from reagent_lite.serving.encoding import EncodedRequest
from reagent_lite.serving.models import Decision, Model, new_ids
from reagent_lite.serving.schemas import ActRequest, RequestError, describe_actions, example_request

Arm = ModelArm | CallerArm


@dataclass(slots=True)
class Routed:
    """A request on its way through the service. Later steps fill in the later fields."""

    arm: Arm
    encoded: EncodedRequest
    decision_id: str | None
    """Drawn ahead of the decision if it is what assigns the arm."""
    decision: Any = None
    """A `Decision`, or the `ModelError` that prevented one."""
    shadow: dict[str, Decision] | None = None
    """By the shadow's model version."""


class Router:
    """One deployment, loaded. A plain bundle is a single arm with an empty name."""

    def __init__(
        self,
        arms: Sequence[Arm],
        actions: SharedActions,
        deployment: Deployment | None = None,
    ) -> None:
        self.arms = {arm.name: arm for arm in arms}
        self.actions = actions
        self.deployment = deployment
        self.shadows: list[Shadow] = []
        self.share = share = 0.0 if deployment is None else deployment.candidate_share
        shares = {"control": 1 - share, "candidate": share}
        self._needs_default = any(arm.model is None and shares[arm.name] for arm in arms)
        self._spare_ids: list[str] = []
        in_service = [arm.model for arm in arms if arm.model and shares.get(arm.name, 1)]
        self.histories = [model.history for model in in_service if model.history]

    @classmethod
    def of_bundle(cls, model: Model) -> "Router":
        actions = SharedActions(model.bundle.action_space, items=model.bundle.items)
        return cls([ModelArm(model, actions)], actions)

    @classmethod
    def of_deployment(
        cls,
        deployment: Deployment,
        models: Mapping[str, Model],
        *,
        seed: Sequence[int] | None,
        admit_actions: Callable[[ActionSpace], None] | None,
    ) -> "Router":
        """Raises `InputError` if the arms do not fit together.

        Args:
            deployment: The file's content.
            models: By arm. A candidate without a share may be left out.
            seed: For the exploration of a caller's arm.
            admit_actions: See `CallerArm`.
        """
        space = _shared_space(deployment, models)
        has_caller = any(arm.caller for arm in deployment.named_arms.values())
        items = next((model.bundle.items for model in models.values()), None)
        actions = SharedActions(
            space, any_name=has_caller and deployment.actions is None, items=items
        )
        arms: list[Arm] = []
        for number, (name, arm) in enumerate(deployment.named_arms.items()):
            if name in models:
                limit = deployment.max_missing
                arms.append(ModelArm(models[name], actions, name=name, max_missing=limit))
            elif arm.caller:
                if arm.epsilon and isinstance(space, Continuous):
                    raise InputError(
                        f"arms.{name} has an epsilon, but the action is continuous. "
                        "Give it noise instead, and state action_ranges."
                    )
                own_seed = None if seed is None else [*seed, number + 1]
                policy = CallerPolicy(space, epsilon=arm.epsilon, noise=arm.noise, seed=own_seed)
                arms.append(CallerArm(policy, actions, name=name, admit_actions=admit_actions))
        return cls(arms, actions, deployment)

    def add_shadow(self, model: Model) -> None:
        """Raises `InputError` if its actions are not of the arms' kind."""
        if self.actions.space is not None:
            _check_same_kind("the arms", self.actions.space, "it", model.bundle.action_space)
        self.shadows.append(Shadow(model))

    @property
    def models(self) -> list[Model]:
        """Those of the arms, the control's first."""
        return [arm.model for arm in self.arms.values() if arm.model is not None]

    def describe(self) -> str:
        """For a message."""
        if self.deployment is None:
            return f"model {self.arms[''].version}"
        shares = {"control": 1 - self.share, "candidate": self.share}
        parts = [f"{n} {arm.version} {100 * shares[n]:g}%" for n, arm in self.arms.items()]
        parts += [f"shadow {shadow.version}" for shadow in self.shadows]
        return f"experiment {self.deployment.experiment!r} ({', '.join(parts)})"

    def changes_within_experiment(self, old: "Router") -> list[str]:
        """A warning for each arm whose model changed while two arms are being compared."""
        if self.deployment is None or old.deployment is None or not (self.share and old.share):
            return []
        if self.deployment.experiment != old.deployment.experiment:
            return []
        return [
            f"The {name} changed from {old.arms[name].version} to {arm.version} within one "
            "experiment, whose rows now mix two policies. Give the experiment a new name."
            for name, arm in self.arms.items()
            if arm.version != old.arms[name].version
        ]

    def assign(self, request: ActRequest) -> tuple[Arm, str | None]:
        """The request's arm, and the decision's id if that is the unit. Raises `RequestError`."""
        if request.default_action is None:
            # It is asked of every arm's requests, or the arms would not serve the same population.
            if self._needs_default:
                problem = "is required, since an arm of this deployment is the caller's own."
                raise RequestError("default_action", problem)
            request.check_no_default_probability()
        if self.deployment is None:
            return self.arms[""], None
        unit = request.mdp_id if request.unit_id is None else request.unit_id
        decision_id = None
        if unit is None:
            self._spare_ids = self._spare_ids or new_ids(64)  # one system call for many
            unit = decision_id = self._spare_ids.pop()
        return self.arms[assign_arm(self.deployment.experiment, unit, self.share)], decision_id

    def share_history(self, arm: Arm, encoded: EncodedRequest) -> None:
        """Check the request's history for the other arms too, and keep the longest for the log.

        So all arms refuse the same requests, and every row can evaluate any arm. Raises
        `RequestError`.
        """
        for encoder in self.histories:
            if arm.model is None or encoder is not arm.model.history:
                history = encoder.encode(encoded.request.history)
                if encoded.history is None or history.steps > encoded.history.steps:
                    encoded.history = history

    def example_request(self, seed: int = 0, candidates: int = 2) -> dict[str, Any]:
        """A body for `/v1/act` that every arm takes: for the docs and for `bench`."""
        schemas = [model.manifest.inputs for model in self.models]
        space = self.actions.space or Discrete(["a", "b"])
        state = [feature for schema in schemas for feature in schema.state_features]
        steps = max((schema.history_steps for schema in schemas), default=0)
        inputs = Schema(
            state_features=state if schemas else [Feature(name="age", low=18, high=80)],
            action_kind=space.kind,
            actions=list(space.names),
            history=History(steps=steps) if steps else None,
            action_features=[feature for schema in schemas for feature in schema.action_features],
        )
        request = example_request(inputs, seed, candidates)
        if self.actions.item_actions:
            ids = self.actions.item_actions.items.ids
            request["possible_actions"] = random.Random(seed).sample(ids, min(candidates, len(ids)))
        if self.actions.space is None:
            request["possible_actions"] = list(space.names)
        if self._needs_default:
            match space:
                case Discrete(names=names):
                    request["default_action"] = names[0]
                case Parametric():
                    request["default_action"] = request["possible_actions"][0]
                case _:
                    request["default_action"] = {part.name: part.low for part in space.features}
        return request


def _shared_space(deployment: Deployment, models: Mapping[str, Model]) -> ActionSpace | None:
    """The action space that the file states, or else that of all the bundles together."""
    spaces: dict[str, ActionSpace] = {}
    if deployment.actions is not None:
        spaces["actions"] = Discrete(deployment.actions)
    if deployment.action_ranges is not None:
        ranges = deployment.action_ranges.items()
        parts = [Feature(name=name, low=low, high=high) for name, (low, high) in ranges]
        spaces["action_ranges"] = Continuous(features=parts)
    spaces |= {f"arms.{name}": model.bundle.action_space for name, model in models.items()}
    if not spaces:
        return None
    (first_key, first), *others = spaces.items()
    for key, space in others:
        _check_same_kind(first_key, first, key, space)
        if deployment.actions is not None and set(space.names).isdisjoint(first.names):
            raise InputError(
                f"{key} knows none of the listed actions. Its own are such as {space.names[0]!r}."
            )
    if isinstance(first, Discrete) and deployment.actions is None:
        return Discrete(list(dict.fromkeys(n for space in spaces.values() for n in space.names)))
    return first


def _check_same_kind(first_key: str, first: ActionSpace, key: str, space: ActionSpace) -> None:
    if describe_actions(first) != describe_actions(space):
        raise InputError(
            f"the actions of {first_key} are {describe_actions(first)}, and those of {key} are "
            f"{describe_actions(space)}. One request cannot suit both."
        )

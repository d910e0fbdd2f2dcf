"""Decisions in the caller's own process."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self

from reagent_lite.bundle.manifest import BundleManifest
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.errors import ModelError
from reagent_lite.output import PathLike
from reagent_lite.serving.arms import ModelArm
from reagent_lite.serving.encoding import EncodedRequest, to_action_list
from reagent_lite.serving.models import Model
from reagent_lite.serving.schemas import ActRequest, RequestError, to_request

if TYPE_CHECKING:
    import pandas as pd


class Policy:
    """A bundle that answers as the service does, without HTTP and without a log.

    Threads may share a policy. A request that the service would refuse raises `InputError`.

    Args:
        bundle: A bundle's folder, or the run that holds it.
        seed: Fixes the sequence of exploratory draws.

    Example:
        >>> policy = rl.Policy("runs/first")
        >>> policy.act({"segment": "loyal", "fatigue": 1})["action"]
        'send'
    """

    def __init__(self, bundle: PathLike, *, seed: int | None = None) -> None:
        self.bundle = Bundle(bundle)
        self._model = Model(self.bundle, seed)
        self._arm = ModelArm(self._model)

    @classmethod
    def load(cls, bundle: PathLike, *, seed: int | None = None) -> Self:
        """The same as `Policy(bundle, seed=seed)`.

        Args:
            bundle: A bundle's folder, or the run that holds it.
            seed: Fixes the sequence of exploratory draws.

        Example:
            >>> policy = rl.Policy.load("runs/first", seed=0)
        """
        return cls(bundle, seed=seed)

    @property
    def manifest(self) -> BundleManifest:
        """The bundle's `manifest.json`: its features, actions, exploration and version."""
        return self.bundle.manifest

    def act(
        self,
        state_features: Mapping[str, Any] | Iterable[float] | None = None,
        possible_actions: Iterable[Any] | None = None,
        *,
        history: Sequence[Mapping[str, Any]] | None = None,
        default_action: Any = None,
        default_action_probability: float | None = None,
        timestamp: datetime | str | float | None = None,
    ) -> dict[str, Any]:
        """Draw one action.

        Args:
            state_features: Raw features by name, nested or flat, or a vector. An absent feature,
                None, NaN, `pd.NA` and `pd.NaT` are missing. Leave it out if the model has none.
            possible_actions: The names that may be chosen, by default all. For a parametric
                policy, the features of each candidate.
            history: The episode's earlier steps, oldest first, each with `state_features`,
                `action` and `reward` (None if not known yet); `[]` on its first step. Required if
                the policy was trained with `history.steps`, and otherwise ignored.
            default_action: What your own system would do. It is the answer if the model fails, or
                if more than half of its features are missing.
            default_action_probability: The chance that your system would do that, by default 1.
            timestamp: The time of the decision, up to which ages count; by default now.

        Returns:
            The fields of a response from `/v1/act`, such as `action` and `action_probability`.

        Example:
            >>> policy.act({"fatigue": 1}, possible_actions=["drop", "send"])["probabilities"]
            [0.01, 0.99]
        """
        if possible_actions is not None:
            possible_actions = to_action_list(possible_actions)
        request = ActRequest(
            state_features, possible_actions, default_action=default_action, history=history
        )
        if default_action_probability is not None:
            stated = to_request({"default_action_probability": float(default_action_probability)})
            request.default_action_probability = stated.default_action_probability
        if timestamp is not None:
            request.timestamp = to_request({"timestamp": timestamp}).timestamp
        return self._decide([self._encode(request)])[0]

    def act_batch(self, requests: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Draw an action for each of several requests, in one inference.

        Args:
            requests: Each is like the body of `/v1/act`.

        Returns:
            What `act` returns, for each request in order.

        Example:
            >>> policy.act_batch([{"state_features": {"fatigue": n}} for n in range(4)])
        """
        encoded = []
        for index, fields in enumerate(requests):
            try:
                actions = fields.get("possible_actions") if type(fields) is dict else None
                if actions is not None and type(actions) is not list:
                    fields = {**fields, "possible_actions": to_action_list(actions)}
                encoded.append(self._encode(to_request(fields)))
            except RequestError as error:
                raise error.within(f"requests[{index}]") from None
        return self._decide(encoded)

    def probabilities(
        self, frame: "pd.DataFrame", possible_actions: Iterable[Any] | None = None
    ) -> "pd.DataFrame":
        """The probabilities that `act` would draw from, exploration included, for many states.

        Args:
            frame: One row a state, and one column a raw feature. A column may hold maps or
                vectors, and so may a column `state_features`. Other columns are ignored. A feature
                that has no column is missing, with a warning in the log. A policy that sees earlier
                steps also needs a column `history`, with each row's list as `act` takes it.
                The ages of times count up to the column `timestamp`, or else up to now.
            possible_actions: One list for all rows, as for `act`. Or, with the frame's index, a
                Series of such lists, or a DataFrame of booleans with one column an action. By
                default, the frame's column of that name.

        Returns:
            A DataFrame with the frame's index and one column for each action, which is 0 where
            the action is not possible. For a parametric policy, column `i` is each row's
            candidate `i`; with an item table, the columns are ids unless each row has its own
            list. A continuous policy has no such table, and raises `InputError`.

        Example:
            >>> policy.probabilities(pd.DataFrame({"fatigue": [0, 9]}, index=["ann", "bo"]))
                 drop  send
            ann  0.01  0.99
            bo   0.99  0.01
        """
        from reagent_lite.serving.frames import action_probabilities  # this imports pandas

        return action_probabilities(self._model, frame, possible_actions)

    def _encode(self, request: ActRequest) -> EncodedRequest:
        if request.default_action is None:
            request.check_no_default_probability()
        return self._arm.encode(request)

    def _decide(self, requests: list[EncodedRequest]) -> list[dict[str, Any]]:
        decisions = []
        for result in self._arm.decide(requests):
            if isinstance(result, ModelError):
                raise result
            decisions.append(result)
        return decisions

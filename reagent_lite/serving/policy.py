"""Decisions in the caller's own process."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from reagent_lite.bundle.manifest import BundleManifest
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.output import PathLike
from reagent_lite.serving.decider import Decider
from reagent_lite.serving.messages import ActRequest, RequestError, convert, shown


class Policy:
    """A bundle that answers as the service does, without HTTP and without a log.

    `seed` fixes the sequence of exploratory draws. Threads may share a policy. A request that
    the service would refuse raises `InputError`.
    """

    def __init__(self, bundle: PathLike, *, seed: int | None = None) -> None:
        self.bundle = Bundle(bundle)
        self._decider = Decider(self.bundle, seed)

    @classmethod
    def load(cls, bundle: PathLike, *, seed: int | None = None) -> Self:
        return cls(bundle, seed=seed)

    @property
    def manifest(self) -> BundleManifest:
        return self._decider.manifest

    def act(
        self, state_features: Mapping[str, Any], possible_actions: Iterable[Any] | None = None
    ) -> dict[str, Any]:
        """One decision, with the fields of an answer from `/v1/act`."""
        features: Any = state_features  # `prepare` checks its type
        offered = None if possible_actions is None else _listed(possible_actions)
        return self._decider.decide([self._decider.prepare(ActRequest(features, offered))])[0]

    def act_batch(self, requests: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """A decision for each request, in order. A request is like the body of `/v1/act`."""
        checked: list[ActRequest] = []
        try:
            checked.extend(map(convert, requests))
        except RequestError as error:
            raise error.within(f"requests[{len(checked)}]") from None
        return self._decider.decide(self._decider.prepare_all(checked))


def _listed(actions: object) -> list[Any]:
    if type(actions) is list:
        return actions
    if isinstance(actions, str | bytes | Mapping) or not isinstance(actions, Iterable):
        raise RequestError("possible_actions", f"must be a list, not {shown(actions)}.")
    return list(actions)

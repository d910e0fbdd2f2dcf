"""An exported policy, exactly as it is served."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from reagent_lite.arrays import Bools, Floats, offsets_of, take_groups
from reagent_lite.bundle.exploration import SquashedNormal
from reagent_lite.bundle.manifest import SEEN_FILE
from reagent_lite.bundle.runtime import Bundle
from reagent_lite.cpe.policies.source import Source, describe_row
from reagent_lite.cpe.problem import Distribution
from reagent_lite.cpe.report import Reason
from reagent_lite.data.choices import Choices
from reagent_lite.data.convert import to_episodes
from reagent_lite.data.dataset import Dataset
from reagent_lite.data.episodes import Episodes
from reagent_lite.data.schema import Schema
from reagent_lite.data.windows import read_windows, reward_times_advice
from reagent_lite.errors import InputError, ModelError
from reagent_lite.settings import Settings
from reagent_lite.settings.history import HistorySettings
from reagent_lite.timeline import TableSchema

_BATCH_SIZE = 50_000  # candidates
_STATES_AT_ONCE = 1000  # the graph may make thousands of one-hot columns of each


def with_history_of(sources: Sequence[Source], settings: Settings) -> Settings:
    """The settings, with a history that holds all that they or any of the bundles ask for.

    The value models must see whatever a policy acts on. Otherwise they would take its action after
    the behavior policy's history for its action after its own.
    """
    bundles = [source.bundle for source in sources if isinstance(source, BundleSource)]
    histories = [settings.history, *(bundle.manifest.inputs.history for bundle in bundles)]
    used = [history for history in histories if history and history.steps]
    if not used:
        return settings
    longest = HistorySettings(
        steps=max(history.steps for history in used),
        reward_delay=min(history.reward_delay for history in used),
    )
    return settings.model_copy(update={"history": longest})


class BundleSource(Source):
    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.name = self.model_version = bundle.manifest.model_version

    def check(self, dataset: Dataset) -> list[Reason]:
        manifest, reasons = self.bundle.manifest, []
        if manifest.trained_on is not None and SEEN_FILE not in manifest.checksums:
            text = (
                f"The bundle {self.name} does not list the episodes that it was trained on, so "
                "none could be left out, and any that are here flatter it. Export it again from "
                "its run."
            )
            reasons.append(Reason(code="seen_unknown", text=text, blocks=True))
        history = manifest.inputs.history
        if history and history.sees_rewards and dataset.lacks_reward_times(history.steps):
            raise InputError(
                f"The policy in {self.bundle.folder} sees earlier rewards, and these transitions "
                f"do not say when their feedback arrived. {reward_times_advice(history.steps)}"
            )
        if manifest.inputs.has_ages and not dataset.has_decision_times():
            raise InputError(
                f"The policy in {self.bundle.folder} takes the ages of times, and these logs do "
                "not say when each decision was made. Set columns.timestamp."
            )
        if missing := self._missing_features(dataset.manifest.table):
            text = (
                f"The logs lack {len(missing)} of the features of the model {self.name}, such as "
                f"{missing[0]!r}, so it was evaluated with those missing. If they will be there "
                "when it is served, log them and evaluate again."
            )
            reasons.append(Reason(code="missing_features", text=text))
        return reasons

    def actions(self, dataset: Dataset, chosen: Bools) -> set[str]:
        return set(self.bundle.manifest.inputs.actions)

    def distribution(self, table: pa.Table, episodes: Episodes) -> Distribution:
        """An action that the bundle does not know gets probability 0."""
        own = self.bundle.manifest.inputs
        inputs = own.model_copy(update={"actions": episodes.schema.actions, "history": None})
        encoded = to_episodes(table, inputs)
        if own.history:  # whose actions are numbered as the bundle numbers them
            encoded = replace(encoded, windows=read_windows(table, encoded, own))
        if encoded.choices is None:
            return self._density(encoded, episodes.schema)
        return self._probabilities(table, encoded, encoded.choices)

    def _missing_features(self, logs: TableSchema) -> list[str]:
        """The bundle's inputs that the logs lack. Logs of some other problem are refused."""
        inputs = self.bundle.manifest.inputs.as_logged()
        policy = f"The policy in {self.bundle.folder}"
        space = inputs.action_space
        advice = "Give the logs of the problem that it was trained on, with the same settings."
        if space.kind != logs.action_kind:
            raise InputError(
                f"{policy} takes {space.kind} actions, and the logs hold {logs.action_kind} "
                f"ones. {advice}"
            )
        if space.names and not set(space.names) & set(logs.actions):
            raise InputError(
                f"{policy} knows none of the logged actions, such as {logs.actions[0]!r}. {advice}"
            )
        action_features = {feature.name for feature in space.features}
        if not space.finite and action_features != set(logs.action_features):
            raise InputError(
                f"{policy} sets {sorted(action_features)}, and the logged actions "
                f"{sorted(logs.action_features)}. {advice}"
            )
        missing = [f.name for f in inputs.state_features if f.name not in logs.state_features]
        if missing and len(missing) == len(inputs.state_features):
            raise InputError(
                f"{policy} needs features that the logs lack, such as {missing[0]!r}. {advice}"
            )
        return missing + sorted(action_features - set(logs.action_features))

    def _density(self, encoded: Episodes, logged: Schema) -> SquashedNormal:
        """With the action's features in the order of the logs."""
        count = len(encoded.states)
        batches = np.array_split(np.arange(count), 1 + count // _STATES_AT_ONCE)
        parts = [self.bundle.distribution(encoded.observations(batch)) for batch in batches]
        names = [feature.name for feature in self.bundle.manifest.inputs.action_features]
        order = [names.index(feature.name) for feature in logged.action_features]
        mean = np.concatenate([part.mean for part in parts])[:, order]
        self._require_finite(mean)
        return SquashedNormal(mean, parts[0].std, parts[0].low[order], parts[0].high[order])

    def _probabilities(self, table: pa.Table, encoded: Episodes, choices: Choices) -> Floats:
        offsets, candidates = choices.offsets, choices.candidates
        known = np.ones(len(candidates), dtype=bool)
        if names := self.bundle.manifest.inputs.actions:
            index = {name: number for number, name in enumerate(names)}
            candidates = np.array([index.get(n, -1) for n in encoded.schema.actions])[candidates]
            known = candidates >= 0
        counts = np.add.reduceat(known, offsets[:-1], dtype=np.int64)
        if not counts[: encoded.rows].all():
            raise InputError(
                f"The policy in {self.bundle.folder} knows none of the possible actions of the "
                f"{describe_row(table, int(counts.argmin()))}. Train it on logs that have them, "
                "or leave those rows out."
            )
        known_index, known_offsets = np.flatnonzero(known), offsets_of(counts)
        probabilities = np.where(counts.repeat(np.diff(offsets)) > 0, 0.0, np.nan)
        batches = 1 + max(len(known_index) // _BATCH_SIZE, len(counts) // _STATES_AT_ONCE)
        for states in np.array_split(np.flatnonzero(counts), batches):
            if len(states):
                entries, batch_offsets = take_groups(known_offsets, states)
                batch = known_index[entries]
                q_values, probabilities[batch] = self.bundle.score(
                    encoded.observations(states), Choices(batch_offsets, candidates[batch])
                )
                self._require_finite(q_values)
        return probabilities

    def _require_finite(self, outputs: Floats) -> None:
        if not np.isfinite(outputs).all():
            raise ModelError(
                f"The policy in {self.bundle.folder} gives NaN or infinity on these logs."
            )

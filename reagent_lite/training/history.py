"""Earlier steps in training: their tensors, and the checks that a run with a history must pass."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from reagent_lite.data.dataset import Dataset
from reagent_lite.data.episodes import Episodes
from reagent_lite.data.history import FIRST_STEP
from reagent_lite.data.schema import Schema
from reagent_lite.data.windows import reward_times_advice
from reagent_lite.errors import InputError
from reagent_lite.normalization import Normalization
from reagent_lite.normalization.history import HistoryNormalizer, join
from reagent_lite.settings import Settings, layered
from reagent_lite.settings.history import HistorySettings
from reagent_lite.training.embeddings import state_folds
from reagent_lite.training.layers import Inputs, in_chunks

_log = logging.getLogger(__name__)
_MAX_INPUTS = 50_000


@dataclass(frozen=True)
class WindowTable:
    """`data.history.Windows`, normalized. Each batch gathers its own steps."""

    steps: Tensor
    """[T, width]"""
    index: Tensor
    """[S, K]"""
    reward: Tensor
    """[S, K, 2]"""

    def append_to(self, state: Tensor, indices: Tensor) -> Tensor:
        """Whole observations, from the normalized states [B, W] that have these indices [B]."""
        index = self.index.index_select(0, indices)
        steps = self.steps.index_select(0, index.flatten()).unflatten(0, index.shape)
        return join(state, steps, self.reward.index_select(0, indices))


def normalize_episodes(episodes: Episodes, inputs: Inputs) -> tuple[Tensor, WindowTable | None]:
    """The states' own normalized features, and their windows if there is a history."""
    normalizer, windows = inputs.state, episodes.windows
    fold = state_folds(episodes)
    if not isinstance(normalizer, HistoryNormalizer):
        return in_chunks(normalizer, episodes.states, fold), None
    assert windows is not None
    fold_of_step = fold.new_zeros(len(windows.steps))
    fold_of_step[torch.from_numpy(windows.index).long()] = fold[:, None]
    table = WindowTable(
        normalizer.normalize_steps(torch.from_numpy(windows.steps), fold_of_step),
        torch.from_numpy(windows.index),
        normalizer.normalize_rewards(torch.from_numpy(windows.reward)),
    )
    return in_chunks(normalizer.state, episodes.states, fold), table


def concatenate_windows(tables: Sequence[WindowTable | None]) -> WindowTable | None:
    """One table with the windows of all, in order; None if there is no history."""
    present = [table for table in tables if table is not None]
    if not present:
        return None
    indices, shift = [], 0
    for table in present:
        indices.append(table.index + shift)
        shift += len(table.steps)
    steps = torch.cat([table.steps for table in present])
    return WindowTable(steps, torch.cat(indices), torch.cat([table.reward for table in present]))


def state_bytes(inputs: Inputs) -> int:
    """What one state takes in a table, with its window."""
    if not isinstance(inputs.state, HistoryNormalizer):
        return 4 * inputs.state.width
    # In the service's logs a step is stored twice: as a row, and as it came in later requests.
    steps = 2 * inputs.state.slot_width
    return 4 * (inputs.state.state.width + steps + 3 * inputs.schema.history_steps)


def inherit_history(settings: Settings, earlier: Schema) -> Settings:
    """The settings for `--init`, with the history of the earlier run's inputs."""
    names = set(HistorySettings.model_fields)
    kept = earlier.history.model_dump(include=names) if earlier.history else {"steps": 0}
    for key, given in settings.history.model_dump(exclude_unset=True).items():
        is_open = given in ("auto", None) or (key == "reward_delay" and given <= kept.get(key, 0))
        if not is_open and given != kept.get(key, given):
            raise InputError(
                f"--init keeps the earlier run's networks, where history.{key} is {kept[key]}, "
                f"not {given}. Remove that setting, or train without --init."
            )
    return layered(settings, {"history": kept}) if earlier.history else settings


def check_history(
    dataset: Dataset, sample: Episodes, normalization: Normalization, settings: Settings
) -> None:
    """Refuse a history that cannot be trained on these logs, and warn of rewards that it lacks."""
    history, windows = normalization.inputs.history, sample.windows
    if history is None or windows is None:
        return
    if not (windows.index >= FIRST_STEP).any():
        raise InputError(
            f"history.steps is {history.steps}, but no training episode has an earlier step. Give "
            "a unit's decisions one mdp_id and leave out one_step, or remove history.steps."
        )
    if (width := HistoryNormalizer(normalization).width) > _MAX_INPUTS:
        raise InputError(
            f"With history.steps={history.steps} the network would have {width:,} inputs, and the "
            f"limit is {_MAX_INPUTS:,}. Use fewer steps, features or actions."
        )
    if dataset.lacks_reward_times(history.steps):
        cause = "These transitions do not say when their feedback arrived"
        advice = reward_times_advice(history.steps)
        if history.sees_rewards:
            raise InputError(f"{cause}, and the earlier run sees earlier rewards. {advice}")
        _log.warning(f"{cause}, so the policy will not see earlier rewards. {advice}")
    elif not history.sees_rewards and settings.history.reward_delay < history.steps:
        _log.warning(
            f"No reward is known to have arrived within {history.steps} steps of its decision, so "
            "the policy will not see earlier rewards. Give the decisions and their feedback a "
            "timestamp, or raise history.steps."
        )

"""Replaying a block of updates as one CUDA graph, since small networks are bound by launches."""

import torch

from reagent_lite.training.replay import Replay
from reagent_lite.training.updater import Updater


def can_capture(updater: Updater, replay: Replay) -> bool:
    """Ragged candidates change shape from batch to batch, and all-reduce is left uncaptured."""
    team = updater.team
    return team.device.type == "cuda" and team.size == 1 and replay.data.situations.counts is None


class CapturedBlock:
    """Valid for as long as the updater and the replay keep their tensors."""

    def __init__(self, updater: Updater, replay: Replay) -> None:
        self._updater = updater
        self._updates = updater.recipe.block
        changed = [*updater.tensors.values(), updater.losses]
        if replay.priorities is not None:
            changed.append(replay.priorities)
        before = [tensor.clone() for tensor in changed]
        # Libraries allocate their workspaces on first use, which cannot happen during a capture.
        warm_up = torch.cuda.Stream()
        warm_up.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(warm_up):
            for _ in range(3):
                updater.block(replay, self._updates)
        torch.cuda.current_stream().wait_stream(warm_up)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            updater.block(replay, self._updates)
        for tensor, saved in zip(changed, before, strict=True):
            tensor.copy_(saved)

    def run(self) -> None:
        self._updater.schedule()
        self._graph.replay()
        self._updater.step += self._updates

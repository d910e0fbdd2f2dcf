"""Replaying a block of updates as one CUDA graph, since small networks are bound by launches."""

import torch

from reagent_lite.console import note
from reagent_lite.training.inputs import Inputs
from reagent_lite.training.replay import Replay
from reagent_lite.training.updater import Updater


def use_graphs(updater: Updater, inputs: Inputs) -> bool:
    team, recipe = updater.team, updater.recipe
    if team.device.type != "cuda":
        return False
    obstacles = {
        "several GPUs": team.size > 1,
        "parametric actions, whose batches differ in shape": inputs.candidate is not None,
        "TD3 and an odd training.block": recipe.algorithm == "td3" and recipe.block % 2 == 1,
    }
    obstacle = next((name for name, present in obstacles.items() if present), None)
    if obstacle and team.leads:
        note(f"CUDA graphs are not used with {obstacle}.")
    return obstacle is None


class CapturedBlock:
    """Valid for as long as the updater and the replay keep their tensors."""

    def __init__(self, updater: Updater, replay: Replay) -> None:
        self._updater = updater
        self._updates = updater.recipe.block
        changed = [*updater.tensors.values(), updater.losses]
        if replay.priorities is not None:
            changed.append(replay.priorities)
        before = [tensor.clone() for tensor in changed]
        step, updater.step = updater.step, 0  # the same graph, wherever a run is resumed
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
        updater.step = step
        for tensor, saved in zip(changed, before, strict=True):
            tensor.copy_(saved)

    def run(self) -> None:
        self._updater.schedule()
        self._graph.replay()
        self._updater.step += self._updates

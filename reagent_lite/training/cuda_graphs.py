"""Replaying a block of updates as a CUDA graph."""

import logging

import torch

from reagent_lite.training.layers import RecurrentEncoder
from reagent_lite.training.replay import ReplayBuffer
from reagent_lite.training.trainer import Trainer
from reagent_lite.training.transitions import TransitionTable

_log = logging.getLogger(__name__)


def can_capture(trainer: Trainer, table: TransitionTable) -> bool:
    group, recipe, candidates = trainer.group, trainer.recipe, table.observations.candidates
    if group.device.type != "cuda":
        return False
    if group.size > 1:
        obstacle = "several GPUs that share each batch"
    elif candidates is not None and candidates.padded_count is None:
        obstacle = "numbers of candidates so uneven that padding them would cost more"
    elif trainer.algorithm.online.encoder is not None:
        obstacle = "a custom encoder, whose Python code a graph would skip"
    elif isinstance(trainer.algorithm.online.history, RecurrentEncoder):
        obstacle = "history.encoder=gru"
    elif recipe.algorithm == "td3" and recipe.block % 2 == 1:
        obstacle = "TD3 and an odd training.block"
    else:
        return True
    if group.is_main and trainer.step == 0:
        _log.info("CUDA graphs are not used with %s.", obstacle)
    return False


class CapturedBlock:
    """A block of updates as one CUDA graph, since kernel launches dominate small networks.

    It is valid for as long as the trainer and the replay buffer keep their tensors.
    """

    def __init__(self, trainer: Trainer, replay: ReplayBuffer) -> None:
        self._trainer = trainer
        self._updates = trainer.recipe.block
        changed = [*trainer.state_dict().values(), trainer.loss_totals]
        if replay.priorities is not None:
            changed.append(replay.priorities)
        before = [tensor.clone() for tensor in changed]
        step, trainer.step = trainer.step, 0  # the same graph, wherever a run is resumed
        # Libraries allocate their workspaces on first use, which cannot happen during a capture.
        warm_up = torch.cuda.Stream()
        warm_up.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(warm_up):
            for _ in range(3):
                trainer.run_block(replay, self._updates)
        torch.cuda.current_stream().wait_stream(warm_up)
        self._graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may call CUDA meanwhile.
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            trainer.run_block(replay, self._updates)
        trainer.step = step
        for tensor, saved in zip(changed, before, strict=True):
            tensor.copy_(saved)

    def train(self) -> None:
        """The same as `Trainer.train`, for a whole block."""
        self._trainer.apply_schedule()
        self._graph.replay()
        self._trainer.step += self._updates

"""The gradient update, the same for every algorithm, offline and online.

Updates come in blocks. Sampling, the Bellman targets and the target network's move happen once a
block, so that each update is only a forward pass, a backward pass and one fused AdamW call.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reagent_lite.training.algorithms import Algorithm
from reagent_lite.training.batch import Batch
from reagent_lite.training.distributed import ProcessGroup
from reagent_lite.training.plan import ValueScale
from reagent_lite.training.replay import ReplayBuffer
from reagent_lite.training.transitions import TransitionTable

_TARGET_ROWS = 2048  # states in one pass; more would fall out of the CPU's cache
_PADDED_CANDIDATES = 2**19  # in one pass on a GPU
_CHECKED_ROWS = 1024


class Trainer:
    """Every tensor that it changes is changed in place, as a CUDA graph requires."""

    def __init__(
        self, algorithm: Algorithm[Any], group: ProcessGroup, data_share: float = 1.0
    ) -> None:
        """`data_share` is this rank's fraction of the training rows, and so of the gradient."""
        self.algorithm, self.recipe = algorithm.to(group.device), algorithm.recipe
        self.group, self._data_share = group, data_share
        self.step = 0
        online, target = algorithm.online, algorithm.target
        trainable = [name for name, each in online.named_parameters() if each.requires_grad]
        self._parameters = [online.get_parameter(name) for name in trainable]
        self._online_weights = _flatten(self._parameters)
        self._target_weights = _flatten([target.get_parameter(name) for name in trainable])
        self._decay = None
        """Each weight's own decay, where they differ. AdamW takes only one."""
        shares = [algorithm.weight_decay_share(name) for name in trainable]
        if set(shares) != {1}:
            pairs = zip(self._parameters, shares, strict=True)
            decays = [each.new_full((each.numel(),), share) for each, share in pairs]
            self._decay = self.recipe.weight_decay * torch.cat(decays)
        self._momentum = torch.zeros_like(self._online_weights)
        self._variance = torch.zeros_like(self._online_weights)
        self._adam_steps = self._online_weights.new_zeros(())
        self._learning_rate = self._online_weights.new_zeros(())
        self._progress = self._online_weights.new_zeros(())
        self.loss_totals = self._online_weights.new_zeros(2)
        """The numerator and the denominator of the mean TD loss since `pop_mean_loss`."""

    def train(self, replay: ReplayBuffer, updates: int) -> None:
        """Make one block of updates."""
        self.apply_schedule()
        self.run_block(replay, updates)
        self.step += updates

    def train_on(self, table: TransitionTable, rows: Tensor, targets: Tensor) -> None:
        """The same for batches [updates, B] that the caller has chosen, with its own targets."""
        self.apply_schedule()
        self.update(table, rows, torch.ones_like(rows, dtype=torch.float32), targets)
        self.step += len(rows)

    def apply_schedule(self) -> None:
        """The learning rate falls to zero along a cosine."""
        progress = min(1.0, self.step / self.recipe.steps)
        self._progress.fill_(progress)
        cosine = 1 + math.cos(math.pi * progress)
        self._learning_rate.fill_(self.recipe.learning_rate * cosine / 2)

    def run_block(self, replay: ReplayBuffer, updates: int) -> None:
        """The part of `train` that runs on the device, and that a CUDA graph can capture."""
        batch_size = self.group.local_batch_size(self.recipe.batch_size)
        rows, weights = replay.sample(updates, batch_size, self._progress)
        td_losses = self.update(replay.table, rows, weights)
        replay.update_priorities(rows.flatten(), td_losses)

    def update(
        self, table: TransitionTable, rows: Tensor, weights: Tensor, targets: Tensor | None = None
    ) -> Tensor:
        """Make one update for each batch, then move the target network.

        Args:
            table: The transitions.
            rows: [updates, B], indices into the table.
            weights: [updates, B], the weight of each row's loss.
            targets: [updates * B, N]; by default the algorithm's Bellman targets.

        Returns:
            [updates * B], each row's TD loss.
        """
        updates, batch_size = rows.shape
        if targets is None:
            targets = self.bellman_targets(table, rows.flatten())
        weights = weights * (self._data_share / batch_size)
        batches = zip(rows, targets.split(batch_size), weights, strict=True)
        td_losses = []
        for step, (batch_rows, target, weight) in enumerate(batches, self.step):
            loss = self.algorithm.loss(Batch(table, batch_rows), target, step)
            # The gradient of sum(weight * loss).
            parts = torch.autograd.grad(
                loss.total, self._parameters, weight, materialize_grads=True
            )
            gradient = torch.cat([part.reshape(-1) for part in parts])
            self.group.all_reduce(gradient)
            self._adamw_step(gradient)
            td_losses.append(loss.td.detach())
        self._update_target_network(updates)

        td_loss = torch.cat(td_losses)
        self._record_loss(table, rows.flatten(), td_loss)
        return td_loss

    @torch.no_grad()
    def bellman_targets(self, table: TransitionTable, rows: Tensor) -> Tensor:
        chunk_size = len(rows) if rows.is_cuda else _TARGET_ROWS
        states, candidates = table.observations.state, table.observations.candidates
        if candidates is not None and candidates.padded_count is not None:
            chunk_size = max(1, _PADDED_CANDIDATES // candidates.padded_count)
        elif candidates is not None:  # the work grows with the candidates, not with the states
            chunk_size = max(1, 2 * chunk_size * len(states) // len(candidates.features))
        chunks = rows.split(chunk_size)
        return torch.cat([self.algorithm.bellman_target(Batch(table, chunk)) for chunk in chunks])

    def _adamw_step(self, gradient: Tensor) -> None:
        if (limit := self.recipe.max_gradient_norm) is not None:
            gradient.mul_((limit / gradient.norm()).clamp_(max=1))
        if self._decay is not None:
            self._online_weights.mul_(1 - self._learning_rate * self._decay)
        # The operator behind `torch.optim.AdamW(fused=True)`, whose Python takes longer than it.
        torch._fused_adamw_(
            [self._online_weights],
            [gradient],
            [self._momentum],
            [self._variance],
            [],
            [self._adam_steps.add_(1)],
            lr=self._learning_rate,
            beta1=0.9,
            beta2=0.999,
            weight_decay=self.recipe.weight_decay if self._decay is None else 0.0,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )

    @torch.no_grad()
    def _update_target_network(self, updates: int) -> None:
        """Polyak averaging, by as much as `updates` single steps would move it."""
        rate = 1 - (1 - self.recipe.target_rate) ** updates
        self._target_weights.lerp_(self._online_weights, rate)
        online, target = self.algorithm.online.encoder, self.algorithm.target.encoder
        if online is None:
            return
        # Buffers, such as batch norm's running statistics, must match the averaged weights.
        for source, average in zip(online.buffers(), target.buffers(), strict=True):
            self.group.broadcast(source)  # rank 0's, as in DistributedDataParallel
            if source.is_floating_point():  # an infinite constant would interpolate to NaN
                average.copy_(torch.where(average.isfinite(), average.lerp(source, rate), source))
            else:
                average.copy_(source)

    def _record_loss(self, table: TransitionTable, rows: Tensor, td_loss: Tensor) -> None:
        if table.sample_weight is None:
            self.loss_totals[0] += td_loss.mean()
            self.loss_totals[1] += 1
        else:
            weights = table.sample_weight[rows]
            self.loss_totals[0] += (weights * td_loss).mean()
            self.loss_totals[1] += weights.mean()

    def pop_mean_loss(self) -> float:
        """The mean TD loss since the last call."""
        total, count = self.loss_totals.tolist()
        self.loss_totals.zero_()
        return float(total / count) if count else 0.0

    def state_dict(self) -> dict[str, Tensor]:
        """The live tensors of both networks and the optimizer, under their stored names."""
        state = {
            "trained": self._online_weights,
            "averaged": self._target_weights,
            "momentum": self._momentum,
            "variance": self._variance,
            "count": self._adam_steps,
        }
        target = self.algorithm.target.state_dict()
        for name, tensor in self.algorithm.online.state_dict(keep_vars=True).items():
            if not tensor.requires_grad:  # a custom encoder's buffer or frozen parameter
                state[f"trained.{name}"] = tensor
                state[f"averaged.{name}"] = target[name]
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])


def _flatten(parameters: Sequence[nn.Parameter]) -> Tensor:
    """Make the parameters views of one vector, so that AdamW and averaging are one call each."""
    flat = torch.cat([parameter.detach().flatten() for parameter in parameters])
    views = flat.split([parameter.numel() for parameter in parameters])
    for parameter, view in zip(parameters, views, strict=True):
        parameter.data = view.view_as(parameter)
    return flat


class Status(NamedTuple):
    loss: float
    """The mean TD loss since the last check."""
    mean_q: float
    """The policy's mean value in the training states, in the user's units."""
    divergence: str | None
    """What went wrong and what to try, or None."""

    @staticmethod
    def of_all(parts: Sequence["Status"]) -> "Status":
        """Of the ranks that share a model, or of an ensemble's members."""
        return Status(
            sum(part.loss for part in parts) / len(parts),
            sum(part.mean_q for part in parts) / len(parts),
            next((part.divergence for part in parts if part.divergence), None),
        )


@torch.no_grad()
def check_divergence(trainer: Trainer, table: TransitionTable, scale: ValueScale) -> Status:
    """Whether the values are still ones that the rewards allow. Every rank must call this."""
    stride = max(1, len(table) // _CHECKED_ROWS)
    rows = torch.arange(0, len(table), stride, device=table.reward.device)
    outputs = trainer.algorithm.state_value(Batch(table, rows).observations)
    values = outputs.double().cpu() * scale.spread + scale.offset
    mean_q = values.mean()
    if table.sample_weight is not None:
        weights = table.sample_weight[rows].cpu()
        mean_q = (weights * values).sum() / weights.sum()
    loss = trainer.pop_mean_loss()
    own = Status(loss, float(mean_q), _explain(loss, values, scale))
    return Status.of_all(trainer.group.all_gather(own))


def _explain(loss: float, values: Tensor, scale: ValueScale) -> str | None:
    if not (math.isfinite(loss) and values.isfinite().all()):
        return "its loss or its Q-values stopped being finite. Lower training.learning_rate"
    low, high = scale.feasible
    # A good fit overshoots a little, and by more in a few outlying states.
    slack = 0.1 * (high - low) + 0.5 * scale.spread
    for value in values.quantile(values.new_tensor([0.95, 0.05])).tolist():
        if not low - slack <= value <= high + slack:
            return (
                f"its Q-values reached {value:.4g}, but the rewards allow only {low:.4g} to "
                f"{high:.4g}. It is bootstrapping from actions or states that the logs do not "
                "cover. Try a greater training.n_step, a lower training.learning_rate, or a "
                "stronger training.safeguard. A lower gamma also helps, but answers a different "
                "question: later rewards then count for less"
            )
    return None

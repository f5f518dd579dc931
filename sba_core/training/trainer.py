"""The training step: from a batch to new values of one look."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..adapter import Look
from ..data.examples import Examples
from ..errors import SBAError
from ..gates.study import TIMESTEPS, z_grid
from . import adaptive_rank, old_state
from .batches import Batch, Batches
from .checkpointing import blocks_to_checkpoint, checkpointed, estimate_activations, free_memory
from .graphs import Graphed
from .host import Denoiser
from .loss_scale import LossScale
from .optimizer import Optimizer
from .parameters import Parameters
from .rates import full_rate, model_width, rate_at
from .settings import Settings

MAX_BAD_STEPS = 20  # in a row
CHECK_BATCHES = 4
DIVERGED = 1.2  # times the loss at the start


@dataclass(frozen=True)
class Processes:
    """This process's place among those that train together."""

    index: int = 0
    count: int = 1
    mean: Callable[[Tensor], Tensor] = lambda tensor: tensor


class Trainer:
    """Trains one look on a frozen model, a step at a time. `settings.steps` is this look's length.

    A batch follows from the seed and the step alone, so `state` is all that a run needs to go on
    exactly. On CUDA the forward and backward pass replay as a graph, and a step syncs once.
    """

    def __init__(
        self,
        start: Look,
        examples: Examples,
        denoiser: Denoiser,
        settings: Settings,
        processes: Processes,
    ) -> None:
        assert settings.steps >= 0, "Resolve the length with Settings.planned_steps."
        device = denoiser.device
        self.denoiser = denoiser
        self.settings = settings
        self.processes = processes
        self.batches = Batches(examples, denoiser, settings, settings.batch_size * processes.count)
        self.losses: list[float] = []  # one for each step taken; NaN for a skipped one
        self.loss_scale = LossScale(denoiser.dtype)
        self.prunes = adaptive_rank.is_grown(start, settings)
        self.rounds_pruned = 0
        self.width = model_width(denoiser.linears)
        ranks = [layer.rank for layer in start.layers.values()]
        self.rank = settings.rank if self.prunes else sum(ranks) / len(ranks)

        self.probes = examples.with_distinct_texts(32)  # whose captions show what the gate does
        pooled = examples.pooled(example.text for example in self.probes)
        self.grid = z_grid(denoiser.embed_time(TIMESTEPS.to(device)), pooled)  # [T, probes, d_z]
        self.probe_z = self.grid.flatten(0, 1).to(device)

        self.parameters = Parameters(start, device, settings.shared_bases)
        self.blocks = self._plan_memory(examples)
        self.starting_loss = self.checking_loss()
        self.optimizer = Optimizer(self.parameters, settings.gate_lr)

        # One batch's gradient, and last its loss: one tensor, for one exchange between processes.
        self.result = torch.zeros(len(self.parameters.values) + 1, device=device)
        self.graphs = None
        if settings.cuda_graphs and device.type == "cuda":
            self.graphs = Graphed(self._differentiate, device, [self.result[:-1], self.result[-1:]])

    @property
    def lr(self) -> float:
        """The learning rate at the top of the schedule."""
        return full_rate(self.settings, self.width, self.rank)

    def look(self) -> Look:
        """A copy of the look as it now is, on the CPU."""
        look = self.parameters.look()
        return adaptive_rank.without_pruned(look) if self.prunes else look

    def step(self) -> float:
        """Takes one step and returns its loss. One that isn't finite changes no weight."""
        settings, step = self.settings, len(self.losses)
        total = torch.zeros_like(self.result)
        differentiate = self.graphs or self._differentiate
        for index in range(step * settings.accumulation, (step + 1) * settings.accumulation):
            differentiate([*self._batch(index), torch.tensor(self.loss_scale.value)])
            total += self.result
        total = self.processes.mean(total.div_(settings.accumulation))
        gradient = total[:-1].div_(self.loss_scale.value)
        loss, norm = torch.stack([total[-1], gradient.norm()]).tolist()

        finite = math.isfinite(loss + norm)
        if finite:
            if 0 < settings.clip_norm < norm:
                gradient *= settings.clip_norm / norm
            lr = self.lr * rate_at(step, settings)
            self.optimizer.step(gradient, lr, muon=settings.optimizer == "muon")
        else:
            self._check_bad_streak()
        self.losses.append(loss if finite else math.nan)
        self.loss_scale.update(len(self.losses), finite)
        self._prune()
        return self.losses[-1]

    def close(self) -> None:
        """Gives back the memory that CUDA graphs hold."""
        if self.graphs:
            self.graphs.close()

    def check_finite(self) -> None:
        """Raises if most steps were skipped, as such a run has not trained what was asked."""
        skipped = sum(map(math.isnan, self.losses))
        if skipped > len(self.losses) / 2:
            raise self._not_finite(f"{skipped} of {len(self.losses)} steps")

    @torch.no_grad()
    def checking_loss(self) -> float:
        """The mean loss on one row of each of the run's first batches."""
        total = 0.0
        for index in range(CHECK_BATCHES):
            row = self.batches[index].rows(slice(1)).to(self.denoiser.device)
            with self._adapted(row):
                total += float(row.errors(self.denoiser))
        return total / CHECK_BATCHES

    def divergence(self) -> str | None:
        """A warning if the look does much worse on the run's first batches than at its start."""
        loss = self.checking_loss()
        if loss <= DIVERGED * self.starting_loss or not math.isfinite(self.starting_loss):
            return None
        return (
            f"Training has diverged: the loss on the same pictures rose from "
            f"{self.starting_loss:.3g} to {loss:.3g}, so expect noise in place of the look. "
            f"Train again with lr well below {self.lr:g}."
        )

    def state(self) -> dict[str, Tensor]:
        """All that `restore` needs. The large tensors are the live ones, not copies."""
        progress = {
            "losses": torch.tensor(self.losses, dtype=torch.float64),
            "loss_scale": torch.tensor(self.loss_scale.value),
        }
        return self.parameters.state() | self.optimizer.state() | progress

    def restore(self, state: dict[str, Tensor]) -> None:
        """Goes on from `state`, or raises a ValueError that says what is wrong with it.

        A state that release 0.1.0 stored goes on under AdamW.
        """
        is_old = old_state.is_old(state)
        if is_old:
            state = old_state.migrated(state, self.parameters)
        self._check_state(state)
        if is_old:
            self.settings = replace(self.settings, optimizer="adamw")
        self.losses[:] = state["losses"].tolist()
        self.loss_scale.restore(float(state["loss_scale"]))
        self.parameters.restore(state)
        self.optimizer.restore(state, steps=sum(map(math.isfinite, self.losses)))
        self._prune()  # `steps` may have been lowered to where no step is left.

    def _check_state(self, state: dict[str, Tensor]) -> None:
        for name, ours in self.state().items():
            if name not in state:
                raise ValueError(f"it has no {name}")
            theirs = state[name]
            shape = (theirs.numel(),) if name == "losses" else ours.shape
            if theirs.shape != shape or not theirs.is_floating_point():
                raise ValueError(f"the size or type of its {name} is not this run's")
            if name != "losses" and not theirs.isfinite().all():
                raise ValueError(f"there are numbers that are not finite in its {name}")
            if name in ("projection", "center") and ours.any() and not theirs.any():
                raise ValueError(f"its gate's {name} is all zero")

        losses = state["losses"]
        impossible = losses.isinf() | (losses < 0)
        if state["loss_scale"] <= 0 or (state["variance"] < 0).any() or impossible.any():
            raise ValueError("it holds numbers that no run can give")
        has_learnt = bool((losses > 0).any())
        if any(bool(state[name].any()) != has_learnt for name in self.optimizer.state()):
            raise ValueError("its losses or its optimiser's moments are all zero")
        for name, layer in self.parameters.layers(state["values"]).items():
            start = self.parameters.start.layers[name]
            for saved, first in zip(layer[::2], start[::2], strict=True):  # B may well be zero.
                if first.any() and not saved.any():
                    raise ValueError(f"its weights for {name} are all zero")

    def _check_bad_streak(self) -> None:
        before = self.losses[1 - MAX_BAD_STEPS :]
        if sum(map(math.isnan, before)) == MAX_BAD_STEPS - 1:
            raise self._not_finite(f"{MAX_BAD_STEPS} steps in a row")

    def _not_finite(self, steps: str) -> SBAError:
        return SBAError(
            f"The loss or its gradient was not finite for {steps}, in {self.denoiser.dtype} at a "
            f"learning rate of {self.lr:g}. Lower lr, or set precision to bf16 or fp32. "
            "Those steps changed no weights."
        )

    def _prune(self) -> None:
        rounds = adaptive_rank.rounds_due(len(self.losses), self.settings.steps)
        if self.prunes and rounds > self.rounds_pruned:
            adaptive_rank.prune(self.optimizer, rounds)
            self.rounds_pruned = rounds

    def _batch(self, index: int) -> Batch:
        """This process's rows."""
        return self.batches[index].rows(slice(self.processes.index, None, self.processes.count))

    def _adapted(self, batch: Batch) -> AbstractContextManager[None]:
        denoiser = self.denoiser
        z = denoiser.z(batch.timesteps, batch.pooled)
        return self.parameters.adapted(denoiser.linears, z, denoiser.dtype)

    def _differentiate(self, inputs: Sequence[Tensor]) -> None:
        """Fills `result` from a batch and the loss scale. It never syncs, so it can be a graph."""
        *tensors, loss_scale = (tensor.to(self.denoiser.device) for tensor in inputs)
        batch = Batch(*tensors)
        with torch.enable_grad(), self._adapted(batch), checkpointed(self.blocks):
            loss = (batch.errors(self.denoiser) * batch.weight).mean()
            objective = loss
            if self.settings.sparsity:
                logits = self.parameters.logits(self.probe_z)
                objective = loss + self.settings.sparsity * sparsity_penalty(logits)
            (gradient,) = torch.autograd.grad(objective * loss_scale, self.parameters.values)
        torch.cat([gradient, loss.detach()[None]], out=self.result)

    def _plan_memory(self, examples: Examples) -> list[torch.nn.Module]:
        """The blocks to checkpoint. Raises if the largest batch can't fit.

        Its probes are also the attention call that torch needs before a checkpointed one. Without
        it, the recomputation picks another backend and raises CheckpointError.
        """
        denoiser, settings = self.denoiser, self.settings
        row = self.batches[0].rows(slice(1)).to(denoiser.device)

        def forward(side: int) -> None:
            probe = row._replace(noisy=row.noisy.new_zeros(*row.noisy.shape[:2], side, side))
            with torch.enable_grad(), self._adapted(probe):
                probe.predicted(denoiser)

        area = max(math.prod(example.sizes[-2:]) for example in examples.train)
        activations = estimate_activations(denoiser, forward, area // 64, settings.batch_size)
        free = free_memory(denoiser.device)
        look_bytes = self.parameters.values.nbytes
        return blocks_to_checkpoint(activations, settings.checkpointing, look_bytes, free)


def sparsity_penalty(logits: Tensor) -> Tensor:
    """Least where each call uses one basis and all calls together use all. `[G, calls, K]`."""
    each = logits.log_softmax(-1)
    overall = each.logsumexp(1) - math.log(logits.shape[1])
    return _entropy(each) - _entropy(overall)


def _entropy(log_shares: Tensor) -> Tensor:
    return -(log_shares.exp() * log_shares).sum(-1).mean()

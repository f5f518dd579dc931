"""The optimiser step."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from ..adapter import Look
from ..data.examples import Examples
from ..errors import SBAError
from ..gates.study import TIMESTEPS, z_grid
from .adaptive_rank import prune, without_pruned
from .batches import Batch, Batches
from .checkpointing import activation_bytes, blocks_to_checkpoint, checkpointed
from .graphs import Function, Graphed
from .host import Denoiser
from .parameters import Parameters
from .settings import Settings

MAX_BAD_STEPS = 20


@dataclass(frozen=True)
class Processes:
    """This process's place among those that train together."""

    index: int = 0
    count: int = 1
    mean: Callable[[Tensor], Tensor] = lambda tensor: tensor


class Trainer:
    def __init__(
        self,
        start: Look,
        examples: Examples,
        denoiser: Denoiser,
        settings: Settings,
        processes: Processes,
    ) -> None:
        self.denoiser, self.settings, self.processes = denoiser, settings, processes
        device = denoiser.device
        paced = settings.gate != "author"
        self.parameters = Parameters(start, device, settings.shared_bases, paced)
        self.batches = Batches(examples, denoiser, settings, settings.batch_size * processes.count)
        self.probes = examples.some(32)
        times = denoiser.embed_time(TIMESTEPS.to(device))
        self.grid = z_grid(times, examples.pooled(example.text for example in self.probes))
        self.probe_z = self.grid.flatten(0, 1).to(device)
        self.losses: list[float] = []  # one for each step taken; NaN for a skipped one
        self.loss_scale = 2.0**14 if denoiser.dtype == torch.float16 else 1.0

        # Adam moves each weight by about lr, so a wider layer's output moves further.
        width = max(m.out_features for name, m in denoiser.linears.items() if "proj_in" in name)
        self.lr = settings.lr or 0.512 / width
        # A gate that 0.1.0 fitted to folders stays as it is.
        fitted = start.gate.shared and start.gate.projection is None
        self.rates = 1.0, 0.0 if fitted else settings.gate_lr
        self.trained = self.parameters.weights, self.parameters.gate
        groups = [{"params": [parameter]} for parameter in self.trained]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=0, fused=True)

        self.result = torch.zeros(sum(p.numel() for p in self.trained) + 1, device=device)
        self.blocks = blocks_to_checkpoint(denoiser, settings.checkpointing, self._memory(examples))
        self.compute: Function = self._gradients
        if settings.cuda_graphs and device.type == "cuda":
            self.compute = Graphed(self._gradients, device)

    def look(self) -> Look:
        look = self.parameters.look()
        return without_pruned(look) if self.settings.adaptive_rank else look

    def step(self) -> float:
        """Takes one step and returns its loss. A step that isn't finite changes no weight."""
        settings, step = self.settings, len(self.losses)
        total = torch.zeros_like(self.result)
        for index in range(step * settings.accumulation, (step + 1) * settings.accumulation):
            self.compute([*self._batch(index), torch.tensor(self.loss_scale)])
            total += self.result
        total = self.processes.mean(total.div_(settings.accumulation))
        gradient = total[:-1].div_(self.loss_scale)
        loss, norm = torch.stack([total[-1], gradient.norm()]).tolist()
        if not math.isfinite(loss + norm):
            return self._skip()

        if 0 < settings.clip_norm < norm:
            gradient *= settings.clip_norm / norm
        pieces = gradient.split([parameter.numel() for parameter in self.trained])
        for i, group in enumerate(self.optimizer.param_groups):
            self.trained[i].grad = pieces[i].view_as(self.trained[i])
            group["lr"] = self.lr * self.rates[i] * rate_at(step, settings)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss)
        if settings.adaptive_rank:
            state = self.optimizer.state[self.parameters.weights]
            prune(
                self.parameters, [state["exp_avg"], state["exp_avg_sq"]], step + 1, settings.steps
            )
        if self.denoiser.dtype == torch.float16 and len(self.losses) % 500 == 0:
            self.loss_scale *= 2
        return loss

    def _skip(self) -> float:
        recent = self.losses[1 - MAX_BAD_STEPS :]
        if len(recent) == MAX_BAD_STEPS - 1 and all(map(math.isnan, recent)):
            raise SBAError(
                f"The loss or its gradient was not finite for {MAX_BAD_STEPS} steps in a row, in "
                f"{self.denoiser.dtype} at a learning rate of {self.lr:g}. Lower the rate, or use "
                "bf16 or fp32. Those steps changed no weights."
            )
        if self.denoiser.dtype == torch.float16:
            self.loss_scale /= 2
        self.losses.append(math.nan)
        return math.nan

    def _batch(self, index: int) -> Batch:
        """This process's rows."""
        mine = slice(self.processes.index, None, self.processes.count)
        return self.batches[index].rows(mine)

    def _gradients(self, inputs: Sequence[Tensor]) -> None:
        """The whole forward and backward pass, with no sync, so that it can be a CUDA graph."""
        *tensors, loss_scale = (tensor.to(self.denoiser.device) for tensor in inputs)
        batch = Batch(*tensors)
        with torch.enable_grad(), self._attached(batch), checkpointed(self.blocks):
            loss = (batch.errors(self.denoiser) * batch.weight).mean()
            objective = loss
            if self.settings.sparsity:
                logits = self.parameters.live_gate().logits(self.probe_z)
                objective = loss + self.settings.sparsity * sparsity_penalty(logits)
            gradients = torch.autograd.grad(objective * loss_scale, self.trained)
        torch.cat([*(g.flatten() for g in gradients), loss.detach()[None]], out=self.result)

    def _attached(self, batch: Batch) -> AbstractContextManager[None]:
        denoiser = self.denoiser
        z = denoiser.z(batch.timesteps, batch.pooled)
        return self.parameters.attached(denoiser.linears, z, denoiser.dtype)

    def _memory(self, examples: Examples) -> float:
        """Bytes of activations in the largest batch, scaled up from one small crop.

        This is also the attention call that torch needs before a checkpointed one. Without it,
        the recomputation picks another backend and raises CheckpointError.
        """
        probe = self.batches[0].rows(slice(1)).to(self.denoiser.device)
        probe = probe._replace(noisy=probe.noisy[..., :32, :32])
        with torch.enable_grad(), self._attached(probe):
            kept = activation_bytes(self.denoiser, lambda: probe.predicted(self.denoiser))
        largest = max(example.sizes[-2] * example.sizes[-1] for example in examples.train) / 64
        return kept * self.settings.batch_size * largest / probe.noisy[0, 0].numel()


def sparsity_penalty(logits: Tensor) -> Tensor:
    """Least where each call uses one basis and all calls together use all. `[G, calls, K]`."""
    each = logits.log_softmax(-1)
    overall = each.logsumexp(1) - math.log(logits.shape[1])
    return (overall.exp() * overall).sum(-1).mean() - (each.exp() * each).sum(-1).mean()


def rate_at(step: int, settings: Settings) -> float:
    """The share of the full learning rate that a step takes."""
    rising = min(1, (step + 1) / max(1, settings.warmup * settings.steps))
    done = step / settings.steps
    falling = {"cosine": math.cos(done * math.pi / 2) ** 2, "linear": 1 - done, "none": 1}
    return rising * falling[settings.decay]

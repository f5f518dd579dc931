"""One run of a sampler with adapters: their device copies, and each call of the model."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, cycle, islice
from typing import Any

import torch
from torch import Tensor

from ...sba_core.adapter import linears_of
from ...sba_core.controls import Term, called_anywhere
from ...sba_core.report.calls import log_looks, run_report
from ...sba_core.sampling.layers import batch_changed
from ...sba_core.sampling.stack import Stack
from ...sba_core.sdxl import z_of
from . import panel, sdxl
from .applied import Applied
from .guidance import Cond, Cue, Guidance
from .rows import source_rows


class SamplerRun:
    """The adapters during one run of a sampler.

    It packs only the looks that some prompt calls, and its VRAM goes when it does.
    """

    def __init__(
        self, conds: dict[str, list[Cond]], on_model: Sequence[Applied], batch: int
    ) -> None:
        self.guidance = Guidance(conds, on_model)
        self.batch = batch
        self.cues = list(chain.from_iterable(self.guidance.cues.values()))
        self.terms: dict[Term, tuple[Applied, int]] = {}  # those that may act, and their looks
        for applied in self.guidance.applied:
            called = _called_by(applied, self.cues)
            for i, term in enumerate(applied.controls.terms(applied.adapter)):
                if term.may_act(called[i]) and term.look.layers:
                    self.terms[term] = applied, i
        self._stacks: dict[tuple[Any, torch.device], Stack] = {}  # one for each GPU's model
        self._logits: dict[Applied, dict[float, Tensor]] = defaultdict(dict)  # by timestep

    def __deepcopy__(self, memo: object) -> "SamplerRun":
        return self

    def close(self) -> None:
        """Gives its VRAM back, even if a traceback or another pack still holds the run."""
        self._stacks.clear()

    def size(self) -> int:
        """How many values it puts on the device."""
        return sum(tensor.numel() for term in self.terms for tensor in term.look.tensors())

    def stack_for(self, model: Any, device: torch.device) -> Stack:
        unet = sdxl.unet_of(model)
        if (unet, device) not in self._stacks:
            linears = linears_of(unet)
            # Hooks meet the model only now, and a later node may have changed its sampling.
            for applied in self.guidance.applied:
                sdxl.check_fit(applied.adapter, model, model.model_sampling, linears)
            stack = Stack(list(self.terms), linears, device, sdxl.dtype_of(model))
            self._stacks[unet, device] = stack
        return self._stacks[unet, device]

    @contextmanager
    def adapted(
        self, model: Any, sigma: Tensor, y: Tensor, options: dict[str, Any]
    ) -> Iterator[None]:
        """Adapts the model for one call. `y` holds each row's pooled text."""
        timesteps = model.model_sampling.timestep(sigma).float()
        sigmas, times = torch.stack([sigma.float(), timesteps]).tolist()
        cues = self._cues_of_rows(len(sigma), y[:, : sdxl.pooled_width(model)], options)
        if len(set(sigmas)) == 1 and _all_alike(cues):
            cues = cues[:1]
        amounts = []
        for row, cue in enumerate(cues):
            amounts.append(self._amounts(cue, sigmas[row], times[row], model.model_sampling))
        if not any(map(any, amounts)):
            yield
            return

        time = sdxl.embed_time(sdxl.unet_of(model), timesteps[: len(cues)], sdxl.dtype_of(model))
        z = z_of(time, torch.stack([cue.prompt.pooled for cue in cues]))
        chunks = tuple(options.get("cond_or_uncond", [0]))
        row_map = partial(source_rows, len(sigma), chunks, z.device)
        with self.stack_for(model, z.device).adapted(z, amounts, row_map) as logits:
            for term, values in logits.items():
                applied, _ = self.terms[term]
                self._logits[applied].setdefault(times[0], values[:, -1])
            yield

    def _amounts(self, cue: Cue, sigma: float, timestep: float, sampling: Any) -> list[float]:
        amounts = []
        for term, (applied, look) in self.terms.items():
            amount = 0.0
            if applied in cue.called and applied.acts_at(sigma, sampling):
                keyframe = cue.hooks[applied].strength if applied in cue.hooks else 1.0
                amount = keyframe * term.amount(cue.called[applied][look], timestep)
            amounts.append(amount)
        return amounts

    def _cues_of_rows(self, rows: int, pooled: Tensor, options: dict[str, Any]) -> list[Cue]:
        """The host lays the batch of each conditioning after the last, and names them in order."""
        cues: list[Cue] = []
        for name in options.get("uuids") or [None]:
            # Another pack's own conditioning, made during the run, follows the first positive.
            its_cues = self.guidance.cues.get(name, self.guidance.positives[:1])
            cues += islice(cycle(its_cues), self.batch)
        if len(cues) == rows:
            return cues
        if _all_alike(cues):
            return cues[:1] * rows
        # A tiling wrapper repeats the whole call for each tile, so its texts repeat too.
        tiles = rows // len(cues)
        if tiles * len(cues) == rows and pooled.equal(pooled[: len(cues)].repeat(tiles, 1)):
            return cues * tiles
        raise batch_changed(f"the model got {rows} pictures for {len(cues)} prompts")

    def report(self) -> None:
        """Says in the log and on each node which looks were called, and why the rest were not."""
        for applied in self.guidance.applied:
            positives = [cue for cue in self.guidance.positives if applied in cue.called]
            texts = [cue.prompt.text for cue in positives]
            called = _called_by(applied, self.cues)
            facts = applied.adapter, applied.controls, texts, called
            log_looks(*facts)
            report = run_report(*facts, self._logits[applied])
            panel.show_run(applied.node_id, applied.adapter, report)


def lone_call(on_model: Sequence[Applied], context: Tensor, pooled: Tensor) -> SamplerRun:
    """For a call of the model that no sampler has announced. Each row is a positive prompt."""
    cond = {"uuid": None, "cross_attn": context, "pooled_output": pooled}
    return SamplerRun({"positive": [cond]}, on_model, len(pooled))


def _all_alike(cues: list[Cue]) -> bool:
    return all(map(cues[0].acts_as, set(cues[1:])))


def _called_by(applied: Applied, cues: list[Cue]) -> list[bool]:
    """Which of the adapter's looks any of these cues calls."""
    return called_anywhere(cue.called[applied] for cue in cues if applied in cue.called)

"""Adapts each call of a Diffusers UNet."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..adapter import Adapter, Window
from ..controls import Controls, Term, UnknownWords, called_anywhere
from ..errors import SBAError
from ..report.calls import log_looks
from ..sampling.stack import Stack
from ..sdxl import progress_at, z_of
from .diffusers_prompts import Listener, Row
from .diffusers_unet import unet_linears


class Attached(NamedTuple):
    """One adapter with its settings."""

    adapter: Adapter
    controls: Controls
    window: Window
    terms: list[Term]

    def called(self, row: Row) -> list[bool]:
        try:
            return self.controls.called(self.adapter, row.positive.text, row.negative)
        except UnknownWords as error:
            raise SBAError(
                f"{error} Give the prompt as text to a pipeline that was given to attach or "
                "listen, or name the looks that you want in always_on."
            ) from None


class Hooks:
    """All adapters on one UNet, which keeps this as `sba_hooks` while it has any.

    These are torch's hooks because Accelerate's offloading resets the UNet's `forward`.
    """

    def __init__(self, unet: Any) -> None:
        self.unet = unet
        self.listener = Listener()
        self.attached: dict[object, Attached] = {}
        self.handles: list[Any] = []
        self.call = ExitStack()
        self.pooled = torch.empty(0)  # of the call that has begun
        self.dtype = torch.float32
        self.reported: object = None  # the prompts of the last lines in the log
        self.ready: _Ready | None = None

    @classmethod
    def of(cls, unet: Any) -> "Hooks":
        return getattr(unet, "sba_hooks", None) or cls(unet)

    def put(self, key: object, adapter: Adapter, controls: Controls, window: Window) -> None:
        self.attached[key] = Attached(adapter, controls, window, controls.terms(adapter))
        self.ready = self.reported = None
        if self.handles:
            return
        self.unet.sba_hooks = self
        # To Dynamo these are breaks before the blocks and one after. The blocks compile whole.
        eager = torch.compiler.disable
        self.handles = [
            self.unet.register_forward_pre_hook(eager(self._note_call), with_kwargs=True),
            self.unet.time_proj.register_forward_hook(eager(self._begin)),
            self.unet.register_forward_hook(eager(self._end), always_call=True),
        ]

    def take_off(self, key: object) -> None:
        self.attached.pop(key, None)
        self.ready = None
        if not self.attached:
            self.remove()

    def remove(self) -> None:
        self._end()
        self.listener.stop()
        for handle in self.handles:
            handle.remove()
        if self.handles:
            del self.unet.sba_hooks
        self.attached, self.handles, self.ready = {}, [], None

    def _note_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._end()  # Ctrl-C skips even the hooks that are always called.
        self.pooled = kwargs["added_cond_kwargs"]["text_embeds"]
        self.dtype = (args[0] if args else kwargs["sample"]).dtype

    def _begin(self, module: nn.Module, inputs: tuple[Tensor], features: Tensor) -> None:
        """The UNet's first step: by now an offloaded model is on its device."""
        if not len(self.pooled):
            return  # Something other than the UNet is embedding a timestep.
        rows = self.listener.rows(self.pooled)
        timesteps = inputs[0].tolist()
        terms, amounts = self._amounts(rows, timesteps)
        if not any(map(any, amounts)):
            return
        pooled = torch.stack([row.positive.pooled for row in rows])
        alike = amounts.count(amounts[0]) == len(rows) and len(set(timesteps)) == 1
        if alike and (pooled == pooled[0]).all():
            features, pooled, amounts = features[:1], pooled[:1], amounts[:1]
        time = self.unet.time_embedding(features.to(self.dtype))
        if not self.ready or not self.ready.serves(terms, time):
            self.ready = None  # Its VRAM goes before the next takes any.
            self.ready = _Ready(self.unet, terms, time)
        self.call.enter_context(self.ready.stack.adapted(z_of(time, pooled), amounts))

    def _amounts(
        self, rows: list[Row], timesteps: list[float]
    ) -> tuple[list[Term], list[list[float]]]:
        """The looks that some row calls, and how much of each acts on each row."""
        terms = []
        amounts: list[list[float]] = [[] for _ in rows]
        texts = [(row.positive.text, row.negative) for row in rows]
        for attached in self.attached.values():
            if attached.controls.is_silent(attached.adapter):
                continue
            called = [attached.called(row) for row in rows]
            anywhere = called_anywhere(called)
            if texts != self.reported:
                positives = [positive for positive, _ in texts]
                log_looks(attached.adapter, attached.controls, positives, anywhere)
            for i, term in enumerate(attached.terms):
                if term.may_act(anywhere[i]):
                    terms.append(term)
                    for row, t in enumerate(timesteps):
                        on = attached.window.at(progress_at(t))
                        amounts[row].append(on * term.amount(called[row][i], t))
        self.reported = texts
        return terms, amounts

    def _end(self, *_: Any) -> None:
        self.call.close()
        self.pooled = torch.empty(0)


class _Ready:
    """A stack, and what must stay as it is for the stack to serve another call."""

    def __init__(self, unet: Any, terms: list[Term], time: Tensor) -> None:
        self.kind = time.device, time.dtype
        self.stack = Stack(terms, unet_linears(unet), *self.kind)
        modules = list(unet.modules())
        self.attentions = [module for module in modules if hasattr(module, "to_k")]
        self._refuse_fused()
        # Loading a LoRA or quantising puts new modules in the layers' places.
        layers = set(self.stack.linears.values())
        self.places = []
        for parent in modules:
            for name, child in parent._modules.items():
                if child in layers:
                    self.places.append((parent._modules, name, child))

    def serves(self, terms: list[Term], time: Tensor) -> bool:
        self._refuse_fused()
        in_place = all(slots.get(name) is child for slots, name, child in self.places)
        return in_place and self.stack.terms == terms and self.kind == (time.device, time.dtype)

    def _refuse_fused(self) -> None:
        if any(vars(attention).get("fused_projections") for attention in self.attentions):
            raise SBAError("SBA can't act on fused projections. Call unfuse_qkv_projections().")

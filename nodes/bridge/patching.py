"""Puts adapters on a model: as wrappers around each of the sampler's calls, and nothing longer.

Clones share one UNet, so anything left on it between calls would reach sibling branches.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import comfy.hooks
import comfy.model_management
import torch
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key
from torch import Tensor

from ...sba_core.adapter import Adapter, linears_of
from ...sba_core.controls import Controls
from ...sba_core.errors import SBAError
from ...sba_core.sampling.stack import Stack
from . import panel, sdxl
from .rows import source_rows

KEY = "sba"
LARGE = 128 * 2**20  # Smaller adapters fit in the memory that the host keeps spare.


@dataclass(eq=False)
class Applied:
    """One node's adapter and settings, as carried in `transformer_options`."""

    adapter: Adapter
    controls: Controls = field(default_factory=Controls)
    start_percent: float = 0.0
    end_percent: float = 1.0
    node_id: str | None = None
    provisional: bool = False  # gives way if the same adapter is applied again
    stacks: WeakKeyDictionary[Any, dict[Any, Stack]] = field(default_factory=WeakKeyDictionary)
    trace: list[tuple[Tensor, Tensor]] | None = None  # during a run: timesteps and logits

    def __post_init__(self) -> None:
        self.controls.check(self.adapter)
        if self.start_percent > self.end_percent:
            raise SBAError(f"{self.adapter.name}: start_percent is after end_percent.")

    def __deepcopy__(self, memo: object) -> "Applied":
        return self  # ComfyUI 0.3.75 deep-copies the options at every clone.

    def acts_at(self, sigma: Tensor, sampling: Any) -> bool:
        if self.start_percent <= 0 and self.end_percent >= 1:
            return True  # without waiting for the GPU
        first, last = map(sampling.percent_to_sigma, (self.start_percent, self.end_percent))
        return last <= float(sigma[0]) <= first


def applied_on(patcher: Any) -> list[Applied]:
    return patcher.model_options["transformer_options"].get(KEY, [])


def with_adapter(patcher: Any, applied: Applied) -> Any:
    """A clone of the model, with one more adapter."""
    sdxl.check_patcher(applied.adapter, patcher)
    stack = [a for a in applied_on(patcher) if not (a.provisional and a.adapter is applied.adapter)]
    if not applied.controls.is_silent(applied.adapter):
        stack.append(applied)
    return _with_stack(patcher, stack)


def without(patcher: Any, adapter: Adapter) -> Any:
    """The model less this adapter, or the model itself if it doesn't have it."""
    others = [applied for applied in applied_on(patcher) if applied.adapter is not adapter]
    return patcher if others == applied_on(patcher) else _with_stack(patcher, others)


def _with_stack(patcher: Any, stack: list[Applied]) -> Any:
    clone = patcher.clone()
    options = clone.model_options["transformer_options"]
    options[KEY] = stack
    for kind, wrapper in WRAPPERS.items():
        options.get("wrappers", {}).get(kind, {}).pop(KEY, None)
        if stack:
            add_wrapper_with_key(kind, KEY, wrapper, options)
    if stack:
        clone.add_object_patch("state_dict_for_saving", _refuse_to_save)
    elif applied_on(patcher):
        del clone.object_patches["state_dict_for_saving"]
    return clone


def as_hook(applied: Applied) -> Any:
    """HOOKS that put the adapter on the calls of one conditioning only."""
    group = comfy.hooks.HookGroup()
    if not applied.controls.is_silent(applied.adapter):
        options: dict[str, Any] = {KEY: [applied]}
        add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, _around_call, options)
        group.add(comfy.hooks.TransformerOptionsHook(options, comfy.hooks.EnumHookScope.HookedOnly))
    return group


def _around_call(
    executor: Any,
    x: Tensor,
    sigma: Tensor,
    c_concat: Any = None,
    c_crossattn: Any = None,
    control: Any = None,
    transformer_options: Any = None,
    **conds: Any,
) -> Tensor:
    # Hooks bring wrappers of their own. The outermost takes every adapter, in one stack.
    options = dict(transformer_options or {})
    stack: list[Applied] = options.pop(KEY, [])
    call = partial(executor, x, sigma, c_concat, c_crossattn, control, options, **conds)
    model = executor.class_obj
    on = [applied.acts_at(sigma, model.model_sampling) for applied in stack]
    if not any(on):
        return call()

    ready = prepared(stack, model, x.device)
    timesteps = model.model_sampling.timestep(sigma)
    z = sdxl.z_of_call(model, timesteps, conds["y"])
    chunks = tuple(options.get("cond_or_uncond", [0]))
    with ready.acting(z, on, partial(source_rows, len(z), chunks, z.device)) as logits:
        if 0 in chunks:
            row = chunks.index(0) * len(z) // len(chunks)
            for applied, seen in zip(stack, logits, strict=True):
                if applied.trace is not None:
                    applied.trace.append((timesteps[row], seen[:, row]))
        return call()


def prepared(stack: list[Applied], model: Any, device: torch.device) -> Stack:
    unet, dtype = sdxl.unet_of(model), sdxl.dtype_of(model)
    known = stack[-1].stacks.setdefault(unet, {})
    key = (*stack[:-1], device, dtype)
    if key not in known:
        for applied in stack:  # Hooks meet the model only now, and later nodes may change it.
            sdxl.check_fit(applied.adapter, model, model.model_sampling)
        known[key] = Stack(
            [(a.adapter, a.controls) for a in stack], linears_of(unet), device, dtype
        )
    return known[key]


def _around_run(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """Shows the run's gates on the nodes, and gives back the adapters' VRAM when it ends."""
    stack = applied_on(executor.class_obj.model_patcher)
    for applied in stack:
        applied.trace = []
    try:
        result = executor(*args, **kwargs)
        for applied in stack:
            panel.show_run(applied.node_id, applied.adapter, applied.trace or [])
        return result
    finally:
        for applied in stack:
            applied.trace = None
            applied.stacks.clear()


def _leaving_room(executor: Any, patcher: Any, *args: Any, **kwargs: Any) -> Any:
    """The host loads as much of the UNet as fits, so hold the adapters' room while it decides."""
    values = sum(t.numel() for applied in applied_on(patcher) for t in applied.adapter.tensors())
    size, device = values * sdxl.dtype_of(patcher.model).itemsize, patcher.load_device
    held = []
    if size > LARGE and device.type != "cpu":
        comfy.model_management.free_memory(size, device)
        held.append(torch.empty(size, dtype=torch.uint8, device=device))
    return executor(patcher, *args, **kwargs)


def _refuse_to_save(*_: Any, **__: Any) -> NoReturn:
    raise SBAError(
        "An SBA adapter can't be merged into a checkpoint, as it changes with the timestep and "
        "the prompt. Save the model from before the adapter, or use Export SBA as LoRA."
    )


WRAPPERS = {
    WrappersMP.APPLY_MODEL: _around_call,
    WrappersMP.OUTER_SAMPLE: _around_run,
    WrappersMP.PREPARE_SAMPLING: _leaving_room,
}

"""Puts adapters on a model: as wrappers around the sampler's run and calls, and nothing longer.

Clones share one UNet, so anything left on it between calls would reach sibling branches.
"""

from typing import Any

import comfy.hooks
import comfy.model_management
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...sba_core.adapter import Adapter
from . import merging, sdxl
from .applied import Applied
from .sampler_run import SamplerRun, lone_call

KEY = "sba"  # of our wrappers, and of a model's adapters in its `transformer_options`
RUN = "sba_run"  # of the `SamplerRun`, in the options that the sampler has
LARGE = 128 * 2**20  # Smaller adapters fit in the memory that the host keeps spare.


def applied_on(patcher: Any) -> list[Applied]:
    """The adapters on a model, less those that are turned off."""
    return _audible(_carried(patcher))


def settings_on(patcher: Any, adapter: Adapter) -> list[Applied]:
    """Each time that this adapter was put on the model, even at strength 0."""
    return [applied for applied in _carried(patcher) if applied.adapter is adapter]


def with_adapter(patcher: Any, applied: Applied) -> Any:
    """A clone of the model, with one more adapter."""
    sdxl.check_patcher(applied.adapter, patcher)
    replaced = [other for other in settings_on(patcher, applied.adapter) if other.provisional]
    kept = [other for other in _carried(patcher) if other not in replaced]
    return _carrying(patcher, [*kept, applied])


def without(patcher: Any, adapter: Adapter) -> Any:
    """A clone of the model, less this adapter."""
    return _carrying(patcher, [a for a in _carried(patcher) if a.adapter is not adapter])


class AdapterHook(comfy.hooks.TransformerOptionsHook):
    """Marks a conditioning as one that an adapter acts on. `guidance` looks for the mark."""

    sba_applied: Applied

    def clone(self) -> "AdapterHook":
        clone = super().clone()
        clone.sba_applied = self.sba_applied
        return clone

    def add_hook_patches(self, model: Any, options: Any, target: Any, registered: Any) -> bool:
        registered.add(self)
        _set_wrappers(options["transformer_options"], True)
        return True


def as_hooks(applied: Applied) -> Any:
    """HOOKS that put the adapter on one conditioning, and on the negative that follows it."""
    group = comfy.hooks.HookGroup()
    if not applied.silent:
        hook = AdapterHook({})
        hook.sba_applied = applied
        group.add(hook)
    return group


def _carried(patcher: Any) -> list[Applied]:
    return patcher.model_options["transformer_options"].get(KEY, [])


def _audible(carried: list[Applied]) -> list[Applied]:
    return [applied for applied in carried if not applied.silent]


def _carrying(patcher: Any, carried: list[Applied]) -> Any:
    clone = patcher.clone()
    options = clone.model_options["transformer_options"]
    options[KEY] = carried
    acts = bool(_audible(carried))
    _set_wrappers(options, acts)
    merging.refuse(clone, acts)
    return clone


def _set_wrappers(options: dict[str, Any], wanted: bool) -> None:
    for kind, wrapper in WRAPPERS.items():
        if wanted:  # One that is there keeps its place among the others.
            options.setdefault("wrappers", {}).setdefault(kind, {})[KEY] = [wrapper]
        else:
            options.get("wrappers", {}).get(kind, {}).pop(KEY, None)


def _around_run(executor: Any, noise: Tensor, *args: Any, **kwargs: Any) -> Any:
    guider = executor.class_obj
    options = guider.model_options["transformer_options"]
    options[RUN] = run = SamplerRun(guider.conds, _audible(options.get(KEY, [])), len(noise))
    try:
        result = executor(noise, *args, **kwargs)
    finally:
        del options[RUN]
        run.close()
    run.report()
    return result


def _leaving_room(executor: Any, patcher: Any, *args: Any, **kwargs: Any) -> Any:
    """The host loads as much of the UNet as fits, so hold the adapters' room while it decides."""
    run = kwargs["model_options"]["transformer_options"].get(RUN)
    # Twice, as each call may fold its M and gains into a copy.
    size = 2 * run.size() * sdxl.dtype_of(patcher.model).itemsize if run else 0
    held = []
    if size > LARGE and patcher.load_device.type != "cpu":
        comfy.model_management.free_memory(size, patcher.load_device)
        held.append(torch.empty(size, dtype=torch.uint8, device=patcher.load_device))
    return executor(patcher, *args, **kwargs)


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
    model, options, y = executor.class_obj, transformer_options, conds["y"]
    run = options.get(RUN)
    if run is None:
        pooled = y[:, : sdxl.pooled_width(model)]
        run = lone_call(_audible(options.get(KEY, [])), c_crossattn, pooled)
    with run.adapted(model, sigma, y, options):
        return executor(x, sigma, c_concat, c_crossattn, control, options, **conds)


WRAPPERS = {
    WrappersMP.OUTER_SAMPLE: _around_run,
    WrappersMP.PREPARE_SAMPLING: _leaving_room,
    WrappersMP.APPLY_MODEL: _around_call,
}

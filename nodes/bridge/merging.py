"""Stops the host from saving or merging a model's weights as if they held its adapters."""

import weakref
from typing import Any, NoReturn

from comfy.patcher_extension import CallbacksMP

from ...sba_core.errors import SBAError

KEY = "sba"
SAVING = "state_dict_for_saving"


def refuse(patcher: Any, refusing: bool) -> None:
    """Sets it for a fresh clone, and for the clones made from that."""
    patcher.remove_callbacks_with_key(CallbacksMP.ON_CLONE, KEY)
    vars(patcher).pop("get_key_patches", None)
    if patcher.object_patches.get(SAVING) is _stop:
        del patcher.object_patches[SAVING]
    if refusing:
        patcher.add_object_patch(SAVING, _stop)
        patcher.add_callback_with_key(CallbacksMP.ON_CLONE, KEY, _guard_weights)
        _guard_weights(None, patcher)


def _guard_weights(parent: Any, patcher: Any) -> None:
    """Merge nodes read their second model with a prefix. Hooks call the same method with none."""
    own = weakref.proxy(patcher)  # A cycle would keep the model in memory after its last use.
    read = type(patcher).get_key_patches

    def get_key_patches(filter_prefix: str | None = None) -> Any:
        return _stop() if filter_prefix else read(own)

    patcher.get_key_patches = get_key_patches


def _stop(*_: Any, **__: Any) -> NoReturn:
    raise SBAError(
        "An SBA adapter can't be merged into a model's weights, as it changes with the step and "
        "the prompt. Merge or save the model from before the adapter, or use Export SBA as LoRA."
    )

"""Puts a whole adapter on a MODEL and a CLIP, and takes it off again. Nodes start here."""

from dataclasses import replace
from typing import Any

from ...sba_core.adapter import Adapter
from .applied import Applied
from .hearing import ear_of, hearing
from .patching import with_adapter, without


def put_on(model: Any, clip: Any, applied: Applied) -> tuple[Any, Any]:
    """The model with the adapter, and a CLIP whose prompts it hears. `clip` may be None."""
    clip = hearing(clip)
    return with_adapter(model, replace(applied, ear=ear_of(clip) or applied.ear)), clip


def taken_off(model: Any, adapter: Adapter) -> Any:
    """The model with no part of this adapter."""
    return without(model, adapter)

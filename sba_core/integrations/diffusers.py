"""Sampling with SBA adapters in a Diffusers SDXL pipeline."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from typing import Any

from torch import Tensor

from .. import sdxl
from ..adapter import Adapter, Window
from ..controls import Controls, Prompt
from ..errors import SBAError
from ..file_format import load_adapter
from .diffusers_hooks import Hooks
from .diffusers_text import report_left_out, report_schedule
from .diffusers_unet import pooled_width, unet_linears, z_width

Sliders = Sequence[float] | Mapping[str, float]


@dataclass(eq=False)
class Attached:
    """One adapter on one UNet. `set` changes it for the pictures that follow."""

    hooks: Hooks
    adapter: Adapter
    controls: Controls = field(default_factory=Controls)
    window: Window = field(default_factory=Window)
    was_attached: bool = False

    def set(
        self,
        *,
        strength: float | None = None,
        sliders: Sliders | None = None,
        gate_override: float | None = None,
        block_weights: Mapping[str, float] | None = None,
        gate_prompt: Tensor | None | Any = ...,
        always_on: Collection[str | int] | None = None,
        start_percent: float | None = None,
        end_percent: float | None = None,
    ) -> None:
        """What is left out stays as it is. After an error, everything does."""
        if self.was_attached and self not in self.hooks.attached:
            raise SBAError(f"{self.adapter.name} has been detached. Attach it again.")
        changes = _given(strength=strength, gate_override=gate_override)
        if sliders is not None:
            changes["sliders"] = self._sliders(sliders)
        if block_weights is not None:
            changes["block_weights"] = self._block_weights(block_weights)
        if gate_prompt is not ...:
            changes["gate_prompt"] = self._gate_prompt(gate_prompt)
        if always_on is not None:
            changes["always_on"] = self._look_numbers(always_on)
        controls = replace(self.controls, **changes)
        controls.check(self.adapter)
        self.window = replace(self.window, **_given(start=start_percent, end=end_percent))
        self.controls = controls
        if start_percent is not None or end_percent is not None:
            report_schedule(self.adapter, self.window)
        self.hooks.put(self, self.adapter, controls, self.window)
        self.was_attached = True

    def detach(self) -> None:
        """Removes this adapter, and leaves any others."""
        self.hooks.take_off(self)

    def _sliders(self, sliders: Sliders) -> list[float]:
        names = self.adapter.slider_names
        if not isinstance(sliders, Mapping):
            return list(sliders)
        values = self.controls.slider_values(self.adapter)
        for name, value in sliders.items():
            values[self._place(name, names, "slider")] = value
        return values

    def _look_numbers(self, looks: Collection[str | int]) -> frozenset[int]:
        names = [look.name for look in self.adapter.looks]
        numbers = []
        for look in [looks] if isinstance(looks, str) else looks:
            is_number = isinstance(look, int) and 1 <= look <= len(names)
            numbers.append(int(look) if is_number else self._place(look, names, "look") + 1)
        return frozenset(numbers)

    def _block_weights(self, weights: Mapping[str, float]) -> dict[str, float]:
        blocks = sorted({sdxl.block_of(name) for name in unet_linears(self.hooks.unet)})
        for block in weights:
            self._place(block, blocks, "block")
        return dict(weights)

    def _gate_prompt(self, pooled: Tensor | None) -> Prompt | None:
        if pooled is None:
            return None
        width = pooled_width(self.hooks.unet)
        if not isinstance(pooled, Tensor) or pooled.numel() != width or not pooled.isfinite().all():
            raise SBAError(f"gate_prompt must be one pooled text: a tensor of {width} numbers.")
        return Prompt(None, pooled.detach().flatten().float().cpu())

    def _place(self, name: object, names: Sequence[str], kind: str) -> int:
        if name not in names:
            raise SBAError(
                f"{self.adapter.name}: there is no {kind} {name!r}. There are {', '.join(names)}."
            )
        return names.index(name)


def attach(
    pipeline: Any,
    adapter: Adapter | str | PathLike[str],
    strength: float = 1.0,
    sliders: Sliders = (),
    gate_override: float = 0.0,
    block_weights: Mapping[str, float] | None = None,
    gate_prompt: Tensor | None = None,
    *,
    always_on: Collection[str | int] = (),
    start_percent: float = 0.0,
    end_percent: float = 1.0,
) -> Attached:
    """Adds an adapter to a pipeline or a UNet, on top of those that it has."""
    unet = getattr(pipeline, "unet", pipeline)
    if not isinstance(adapter, Adapter):
        adapter = load_adapter(adapter)
    adapter.check_fits(sdxl.FAMILY, unet_linears(unet), z_width(unet))
    report_left_out(adapter, pipeline)
    attached = Attached(Hooks.of(unet), adapter)
    attached.set(
        strength=strength,
        sliders=sliders,
        gate_override=gate_override,
        block_weights=block_weights,
        gate_prompt=gate_prompt,
        always_on=always_on,
        start_percent=start_percent,
        end_percent=end_percent,
    )
    listen(pipeline)
    return attached


def listen(pipeline: Any) -> None:
    """Lets a pipeline's prompts call the looks on its UNet. `attach` does this for its own."""
    if hasattr(pipeline, "encode_prompt"):
        hooks = Hooks.of(pipeline.unet)
        if not hooks.attached:
            raise SBAError("This pipeline's UNet has no adapter. Call attach before listen.")
        hooks.listener.listen_to(pipeline, partial(_settings_on, hooks))


def detach(pipeline: Any) -> None:
    """Removes every adapter. The model is then bit for bit what it was."""
    Hooks.of(getattr(pipeline, "unet", pipeline)).remove()


def _settings_on(hooks: Hooks) -> list[tuple[Adapter, Controls]]:
    return [(each.adapter, each.controls) for each in hooks.attached.values()]


def _given(**values: float | None) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}

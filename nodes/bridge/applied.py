"""An adapter with one node's settings, as a model or a conditioning's hook carries it."""

from dataclasses import dataclass
from typing import Any

from ...sba_core.adapter import Adapter, Window
from ...sba_core.controls import Controls, UnknownWords
from ...sba_core.errors import SBAError
from .hearing import Ear


@dataclass(frozen=True, eq=False)
class Applied:
    adapter: Adapter
    controls: Controls = Controls()
    window: Window = Window()  # the node's start_percent and end_percent
    ear: Ear | None = None  # of the CLIP that passes through the node
    node_id: str | None = None
    provisional: bool = False  # gives way if the same adapter is applied again

    def __post_init__(self) -> None:
        self.controls.check(self.adapter)

    def __deepcopy__(self, memo: object) -> "Applied":
        return self  # ComfyUI 0.3.75 deep-copies a model's options at every clone.

    @property
    def silent(self) -> bool:
        return self.controls.is_silent(self.adapter)

    def acts_at(self, sigma: float, sampling: Any) -> bool:
        """As the host's ControlNet reads its start and end."""
        if self.window.whole:
            return True
        first = sampling.percent_to_sigma(self.window.start)
        last = sampling.percent_to_sigma(self.window.end)
        return last <= sigma <= first

    def called(self, positive: str | None, negative: str = "") -> list[bool]:
        try:
            return self.controls.called(self.adapter, positive, negative)
        except UnknownWords as error:
            raise SBAError(
                f"{error} Wire CLIP through the SBA node on its way to CLIP Text Encode, as with "
                "Load LoRA, or switch the looks that you want to always on (always_on)."
            ) from None

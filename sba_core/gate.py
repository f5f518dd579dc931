"""The linear map from `z = [t ‖ c]` to each basis's logit."""

from dataclasses import dataclass, replace

import torch
from einops import einsum
from torch import Tensor

from .formula import Rule


@dataclass(frozen=True, eq=False)
class Gate:
    """G gates over K bases, in fp32. G is 1, or the number of layers, in the adapter's order."""

    bias: Tensor  # [G, K]
    weight: Tensor | None = None  # [G, K, d_u]; without it the logits are the bias
    projection: Tensor | None = None  # P [d_u, d_z]; without it u = z
    center: Tensor | None = None  # mu [d_z]
    rule: Rule = "softmax"

    @property
    def shared(self) -> bool:
        return len(self.bias) == 1

    @property
    def z_width(self) -> int | None:
        """How many values of `z` it reads, or None if it reads none."""
        first = self.weight if self.projection is None else self.projection
        return None if first is None else first.shape[-1]

    def logits(self, z: Tensor) -> Tensor:
        """`[G, rows, K]`, from z `[rows, d_z]`."""
        if self.weight is None:
            return self.bias[:, None].expand(-1, len(z), -1)
        with torch.autocast(z.device.type, enabled=False):
            u = z.float()
            if self.projection is not None and self.center is not None:
                u = (u - self.center) @ self.projection.T
            return einsum(self.weight, u, "g k u, rows u -> g rows k") + self.bias[:, None]

    def to(self, device: torch.device) -> "Gate":
        moved = {k: v.to(device) for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **moved)  # type: ignore[arg-type]

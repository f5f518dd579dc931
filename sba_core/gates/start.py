"""The gate that a run starts from."""

import torch
from torch import Tensor

from ..adapter import Gate

TIME_COMPONENTS, TEXT_COMPONENTS = 8, 24


def projected_gate(times: Tensor, pooled: Tensor, bases: int) -> Gate:
    """An even gate on the principal components of `times` `[T, d_t]` and `pooled` `[n, d_c]`.

    Raw z has a large constant part, through which one basis soon takes all the weight.
    """
    projection = torch.block_diag(
        whitening(times, TIME_COMPONENTS), whitening(pooled, TEXT_COMPONENTS)
    )
    center = torch.cat([times.mean(0), pooled.mean(0)])
    return Gate(torch.zeros(1, bases), torch.zeros(1, bases, len(projection)), projection, center)


def author_gate(z_width: int, layers: int, bases: int) -> Gate:
    """An even gate for each layer, on the raw z."""
    return Gate(torch.zeros(layers, bases), torch.zeros(layers, bases, z_width))


def whitening(points: Tensor, count: int) -> Tensor:
    """Rows `[count or fewer, d]` that whiten the largest directions of `points` `[n, d]`.

    A direction is never scaled up past a floor set by the embedding's size. With near-identical
    captions, the gate would otherwise be thrown about by any prompt that it hasn't seen.
    """
    _, singular, directions = torch.linalg.svd(points - points.mean(0), full_matrices=False)
    spread = singular[:count] / len(points) ** 0.5
    floor = 0.1 * points.norm(dim=1).mean() + 1e-12
    real = spread > 1e-3 * floor  # The rest are rounding error.
    return directions[:count] * (real / spread.clamp(min=floor))[:, None]

"""Which row of the call each of a layer's rows belongs to, where a patch has added some."""

import torch
from torch import Tensor

_known: dict[tuple[object, ...], Tensor] = {}  # Sending an index to the GPU waits for it.


def source_rows(
    rows: int, chunks: tuple[int, ...], device: torch.device, layer: str, seen: int
) -> Tensor | None:
    """`chunks` is the host's `cond_or_uncond`. Returns None where no known patch explains it."""
    if ".attn1." in layer and seen % rows == 0:
        # HyperTile cuts each row into tiles, which stay together.
        index = [row for row in range(rows) for _ in range(seen // rows)]
    elif ".attn2." in layer and rows % len(chunks) == 0 and 0 in chunks:
        # Attention-couple packs repeat each positive chunk, once for each region.
        size = rows // len(chunks)
        regions = 1 + (seen - rows) // (size * chunks.count(0))
        index = [
            row
            for i, kind in enumerate(chunks)
            for row in [*range(i * size, (i + 1) * size)] * (regions if kind == 0 else 1)
        ]
    else:
        return None
    if len(index) != seen or seen < rows:
        return None
    key = (device, *index)
    if key not in _known:
        _known[key] = torch.tensor(index, device=device)
    return _known[key]

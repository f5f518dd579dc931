"""The demo's stand-in for SDXL's VAE: latents are colours at an eighth of the size."""

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from safetensors.torch import load_file
from torch import Tensor, nn

from . import DECODER_FILE

CELL = 8
CONTRAST = 1.5


def encode_pixels(pixels: Tensor) -> Tensor:
    """`[n, 3, H, W]` in 0 to 1, to `[n, 4, H/8, W/8]`: each cell's mean colour and brightness."""
    colour = (F.avg_pool2d(pixels, CELL) - 0.5) * CONTRAST
    return torch.cat([colour, colour.mean(1, keepdim=True)], 1)


class Decoder(nn.Module):
    """Paints each pixel as a learnt mix of the nine nearest cells, which keeps edges crisp."""

    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.stem = nn.Conv2d(4, width, 3, padding=1, padding_mode="replicate")
        self.blocks = nn.ModuleList(
            nn.Conv2d(width, width, 3, padding=1, padding_mode="replicate") for _ in range(4)
        )
        self.correction = nn.Conv2d(width, 3, 1)
        self.mix = nn.Conv2d(width, 9 * CELL * CELL, 1)

    @classmethod
    def pretrained(cls) -> "Decoder":
        decoder = cls()
        decoder.load_state_dict(load_file(DECODER_FILE))
        return decoder.requires_grad_(False)

    def forward(self, latent: Tensor) -> Tensor:
        """`[n, 4, h, w]` to `[n, 3, 8h, 8w]`, near 0 to 1."""
        h = self.stem(latent * 4)
        for block in self.blocks:
            h = h + block(F.silu(h))
        colour = latent[:, :3] / CONTRAST + 0.5 + self.correction(h) / 16
        near = F.pad(colour, (1, 1, 1, 1), "replicate").unfold(2, 3, 1).unfold(3, 3, 1).flatten(-2)
        mix = self.mix(h).unflatten(1, (9, -1)).softmax(1)
        cells = einsum(near, mix, "n c y x k, n k p y x -> n c y x p")
        return rearrange(cells, "n c y x (i j) -> n c (y i) (x j)", i=CELL)

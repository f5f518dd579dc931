"""Trains the demo's weights from nothing: `python -m scripts.train_demo_model unet|decoder`.

On one CPU core the UNet takes about an hour and the decoder (`--steps 4000`) five minutes.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from random import Random

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn
from torchvision.transforms.functional import to_tensor
from tqdm import trange

from sba_core.demo import DECODER_FILE, POOLED_WIDTH, UNET_FILE
from sba_core.demo.autoencoder import Decoder, encode_pixels
from sba_core.demo.scenes import abstract, draw, random_scene
from sba_core.demo.text import encode_text
from sba_core.demo.unet import build_unet

# Small pictures teach colour and shape cheaply; the later sizes are those that people sample at.
EARLY_SIZES = [(128, 128)]
LATE_SIZES = [(192, 192)] * 8 + [(128, 128), (160, 224), (224, 160), (256, 256)]

rng = Random(0)


def example(size: tuple[int, int]) -> tuple[Image.Image, str]:
    scene = random_scene(rng)
    caption = scene.caption
    if rng.random() < 0.2:
        scene, caption = abstract(scene, rng), f"an abstract {scene.shape}"
    elif rng.random() < 0.15:
        scene, caption = replace(scene, outline=(36, 32, 44)), f"{caption}, outlined"
    # Filler words come and go and unknown ones are mixed in, so that neither matters.
    words = [w for w in caption.split() if len(w) > 3 or w in ("red", "sea") or rng.random() < 0.8]
    words += [f"w{rng.getrandbits(32)}" for _ in range(rng.choice([0, 0, 1, 2, 4]))]
    return draw(scene, size), " ".join(words) if rng.random() > 0.1 else ""


def orthogonalised(matrix: Tensor) -> Tensor:
    """Muon's update: the matrix with its singular values, all but the tiniest, set to one."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    squares, vectors = torch.linalg.eigh(matrix @ matrix.T)
    return (vectors * (squares + 1e-5 * squares[-1] + 1e-30).rsqrt()) @ vectors.T @ matrix


def fit(model: nn.Module, loss_at: Callable[[float], Tensor], steps: int, output: Path) -> None:
    """Muon for the inner matrices and AdamW for the rest. `loss_at` is told the progress."""
    inner = [p for p in model.parameters() if p.ndim > 1 and 32 <= min(p.shape[:2]) < 256]
    momenta = {p: torch.zeros_like(p) for p in inner}
    adam = torch.optim.AdamW([p for p in model.parameters() if p not in momenta], fused=True)
    for step in (bar := trange(steps, mininterval=20)):
        rate = min((step + 1) / 30, 1, 2 * (1 - step / steps))
        loss = loss_at(step / steps)
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        adam.param_groups[0]["lr"] = 1e-3 * rate
        adam.step()
        for p, momentum in momenta.items():
            assert p.grad is not None
            update = p.grad.lerp(momentum.lerp_(p.grad, 0.1), 0.9).flatten(1)
            scale = 2e-3 * rate * 0.2 * max(update.shape) ** 0.5  # AdamW's typical step size
            p.data.sub_(orthogonalised(update).view(p.shape), alpha=scale)
        bar.set_postfix(loss=loss.item(), refresh=False)
        if (step + 1) % 200 == 0 or step + 1 == steps:
            save_file({k: v.half().contiguous() for k, v in model.state_dict().items()}, output)


def train_unet(steps: int) -> None:
    unet = build_unet().to(memory_format=torch.channels_last)
    for name, parameter in unet.named_parameters():
        if name.rsplit(".", 2)[-2] in ("conv2", "proj_out", "conv_out"):
            nn.init.zeros_(parameter)
    label = unet.add_embedding.linear_1.weight
    label.data[:, POOLED_WIDTH:] = 0  # The size features are ignored, so that any value will do.
    label.register_hook(lambda grad: grad * (torch.arange(grad.shape[1]) < POOLED_WIDTH))
    schedule = DDPMScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")

    def loss_at(progress: float) -> Tensor:
        size = rng.choice(EARLY_SIZES if progress < 0.4 else LATE_SIZES)
        pictures, captions = zip(*(example(size) for _ in range(16)), strict=True)
        latents = encode_pixels(torch.stack([to_tensor(picture) for picture in pictures]))
        context, pooled = map(torch.stack, zip(*map(encode_text, captions), strict=True))
        noise = torch.randn_like(latents)
        timesteps = ((torch.arange(16) + torch.rand(16)) * 1000 / 16).long().clamp(max=999)
        labels = {"text_embeds": pooled, "time_ids": torch.zeros(16, 6)}
        noisy = schedule.add_noise(latents, noise, timesteps)
        v = unet(noisy, timesteps, context, added_cond_kwargs=labels).sample
        return F.mse_loss(v, schedule.get_velocity(latents, noise, timesteps))

    fit(unet, loss_at, steps, UNET_FILE)


def train_decoder(steps: int) -> None:
    decoder = Decoder()

    def patch() -> Tensor:
        scene = random_scene(rng)
        picture = draw(abstract(scene, rng) if rng.random() < 0.6 else scene)
        x, y = rng.randrange(80), rng.randrange(80)
        return to_tensor(picture.crop((x, y, x + 112, y + 112)))

    def loss_at(progress: float) -> Tensor:
        pixels = torch.stack([patch() for _ in range(8)])
        latents = encode_pixels(pixels)
        grain = torch.randn_like(latents) * torch.rand(8, 1, 1, 1) * 0.04  # as sampling leaves
        return F.l1_loss(decoder(latents + grain), pixels)

    fit(decoder, loss_at, steps, DECODER_FILE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["unet", "decoder"])
    parser.add_argument("--steps", type=int, default=3600)
    args = parser.parse_args()
    torch.manual_seed(0)
    {"unet": train_unet, "decoder": train_decoder}[args.part](args.steps)

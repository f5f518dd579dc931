"""What an export needs of the host: its sampler, and its LoRA folders."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...sba_core.adapter import linears_of
from ...sba_core.lora.fitting import STEPS, Sampler, Watcher
from ...sba_core.sdxl import z_of
from . import folders, pictures, sdxl

_files: dict[str, set[Path]] = defaultdict(set)  # that its results spoke of, by the node's `name`


def sampler(patcher: Any, clip: Any, latent: Any, negative: str, cfg: float) -> Sampler:
    """Samples at the latent's size, as KSampler would."""
    unet, dtype = sdxl.unet_of(patcher.model), sdxl.dtype_of(patcher.model)
    empty = torch.zeros_like(latent["samples"][:1])

    @cache
    def encoded(text: str) -> Any:
        return sdxl.encode(clip, text)

    def sample(prompt: str, seed: int, watcher: Watcher) -> None:
        pooled = sdxl.pooled_of(encoded(prompt))[None]

        def around_step(executor: Any, x: Tensor, sigma: Tensor, *args: Any) -> Tensor:
            timestep = patcher.model.model_sampling.timestep(sigma[:1])
            z = z_of(sdxl.embed_time(unet, timestep, dtype), pooled)
            return watcher(lambda: executor(x, sigma, *args), z, float(timestep))

        watched = patcher.clone()
        watched.add_wrapper_with_key(WrappersMP.PREDICT_NOISE, "sba_export", around_step)
        pictures.sample(watched, encoded(prompt), encoded(negative), empty, seed, STEPS, cfg)

    return Sampler(linears_of(unet), dtype, cfg, sample)


def namesakes(outputs: Iterable[Path]) -> dict[Path, Path]:
    """By output, a file that it would replace, or hide from Load LoRA in another LoRA folder."""
    found = {}
    for output in outputs:
        name = output.relative_to(folders.output_folder("loras"))
        for folder in folder_paths.get_folder_paths("loras"):
            if Path(folder, name).exists():
                found[output] = Path(folder, name)
    return found


def remember(name: str, paths: Iterable[Path]) -> None:
    """Watches the files that the node has just written, or found in its way."""
    for path in paths:
        folders.note_own_change(path)
        _files[name].add(path)


def fingerprint(name: str | None) -> int:
    """Changes when a remembered file is changed or deleted, but not when the node writes it.

    A name that comes by a link is None here, and stands for every name.
    """
    if name is None:
        return folders.all_outside_changes()
    return sum(map(folders.outside_changes, _files.get(name, ())))

"""Latents and text embeddings on disk, named by all that they depend on."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from ..errors import SBAError
from ..storage import digest, read_tensors, write_tensors
from .dataset import Picture
from .pictures import Size, fitted, to_pixels

LAYOUT = 1  # Raise it when pictures or captions come to be prepared in another way.
PROBE_TEXT = "a photo of a red fox in the snow, 1girl, masterpiece, oil painting"
READERS = min(8, os.cpu_count() or 1)


class Encoders(Protocol):
    def encode_pixels(self, pixels: Tensor) -> Tensor:
        """`[1, 3, H, W]` in 0 to 1, to a latent on the UNet's scale."""

    def encode_text(self, text: str) -> tuple[Tensor, Tensor]:
        """Plain text of any length, to the context `[tokens, d]` and the pooled text `[d]`."""


@dataclass(frozen=True, slots=True)
class Text:
    key: str
    tokens: int


class Cache:
    """Encoders are known by what they make of a probe.

    That follows a new checkpoint, a merged LoRA, clip skip and precision alike, in any host.
    """

    def __init__(self, folder: Path, host: Encoders) -> None:
        self.folder, self.host = folder, host
        probe = torch.arange(3 * 64 * 64).view(1, 3, 64, 64).square() % 251 / 250
        self._vae = digest(LAYOUT, host.encode_pixels(probe))
        self._text = digest(LAYOUT, *host.encode_text(PROBE_TEXT))

    def latent(self, key: str) -> Tensor:
        return read_tensors(self._path(key))[0]["latent"]

    def embedding(self, text: Text) -> tuple[Tensor, Tensor]:
        tensors = read_tensors(self._path(text.key))[0]
        return tensors["context"], tensors["pooled"]

    def add_caption(self, caption: str) -> Text:
        key = digest(self._text, caption)
        if cached := self._read(key):
            return Text(key, len(cached["context"]))
        return self.add_embedding(*self.host.encode_text(caption), key=key)

    def add_embedding(self, context: Tensor, pooled: Tensor, key: str = "") -> Text:
        key = key or digest(context, pooled)
        self._write(key, "The text encoder's output", context=context, pooled=pooled)
        return Text(key, len(context))

    def add_latent(self, latent: Tensor, source: str, key: str = "") -> str:
        key = key or digest(latent)
        self._write(key, f"The VAE's latent for {source}", latent=latent)
        return key

    def add_pictures(
        self, pictures: Sequence[tuple[Picture, Size]], progress: Callable[[int, int], None]
    ) -> list[str]:
        """Each picture's latent in its bucket. Files are decoded while the VAE works."""
        keys = [digest(self._vae, picture.digest, bucket) for picture, bucket in pictures]
        jobs = {key: job for key, job in zip(keys, pictures, strict=True) if not self._read(key)}
        loaded = _read_ahead(list(jobs.values()))
        for done, (key, pixels) in enumerate(zip(jobs, loaded, strict=True), 1):
            self.add_latent(self.host.encode_pixels(pixels)[0], jobs[key][0].name, key)
            progress(done, len(jobs))
        return keys

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key}.safetensors"

    def _read(self, key: str) -> dict[str, Tensor] | None:
        """None if it is absent, or was cut short by a crash."""
        try:
            return read_tensors(self._path(key))[0]
        except SBAError:
            return None

    def _write(self, key: str, what: str, **tensors: Tensor) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise SBAError(
                f"{what} is not finite. The encoder probably overflows in fp16: run it in fp32 "
                "(in ComfyUI, start with --fp32-vae or --fp32-text-enc)."
            )
        write_tensors(self._path(key), tensors, {}, durable=False)


def _read_ahead(jobs: Sequence[tuple[Picture, Size]]) -> Iterator[Tensor]:
    """In order, with only a few in memory. `Executor.map` would run ahead without bound."""
    with ThreadPoolExecutor(READERS) as pool:
        pending: deque[Future[Tensor]] = deque()
        for job in jobs:
            pending.append(pool.submit(lambda p, bucket: to_pixels(fitted(p.path, bucket)), *job))
            if len(pending) > READERS:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)

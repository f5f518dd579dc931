"""Latents and text embeddings on disk, named by all that they depend on."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import SBAError
from ..storage import digest, read_tensors, write_tensors
from .inspection import READERS, PictureFile
from .pictures import Size, fitted, fitted_mask, to_pixels

LAYOUT = 1  # Raise it when pictures or captions come to be prepared in another way.
PROBE_TEXT = "a photo of a red fox in the snow, 1girl, masterpiece, oil painting!"

Counter = Callable[[int, int], None]  # done, total
Fitting = tuple[PictureFile, Size]  # a file and its bucket


class Encoders(Protocol):
    """A host's VAE and text encoders."""

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        """`[1, 3, H, W]` in 0 to 1, to a latent on the UNet's scale."""

    def encode_text(self, text: str) -> tuple[Tensor, Tensor]:
        """Plain text of any length, to the context `[tokens, d]` and the pooled text `[d]`."""


@dataclass(frozen=True, slots=True)
class Text:
    """A cached text embedding."""

    key: str
    tokens: int


class Cache:
    """A folder of encoded pictures and texts, each found by its key.

    Keys depend on what the encoders make of a probe. That follows a new checkpoint, a merged LoRA,
    clip skip and precision alike, in any host.
    """

    def __init__(self, folder: Path, host: Encoders) -> None:
        self.folder = folder
        self.host = host
        probe = torch.arange(3 * 64 * 64).view(1, 3, 64, 64).square() % 251 / 250
        self._vae = digest(LAYOUT, host.encode_pixels(probe))
        self._text = digest(LAYOUT, *host.encode_text(PROBE_TEXT))

    def latent(self, key: str) -> Tensor:
        return read_tensors(self._path(key))[0]["latent"]

    def mask(self, key: str) -> Tensor:
        """`[1, h, w]` in 0 to 1, at the latent's size."""
        return read_tensors(self._path(key))[0]["mask"]

    def embedding(self, text: Text) -> tuple[Tensor, Tensor]:
        """The context `[tokens, d]` and the pooled text `[d]`."""
        tensors = read_tensors(self._path(text.key))[0]
        return tensors["context"], tensors["pooled"]

    def add_caption(self, caption: str) -> Text:
        key = digest(self._text, caption)
        shape = self._shape(key, "context")
        if shape:
            return Text(key, shape[0])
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
        self, fittings: Sequence[Fitting], count: Counter, mirrored: bool = False
    ) -> list[str]:
        """The key of each picture's latent. Files are decoded while the VAE works."""
        side = ["mirrored"] if mirrored else []
        keys = [digest(self._vae, file.digest, bucket, *side) for file, bucket in fittings]
        missing = self._missing(keys, fittings, "latent")
        loaded = _read_ahead(_load_pixels, missing.values())
        for done, (key, pixels) in enumerate(zip(missing, loaded, strict=True), 1):
            # A VAE is not symmetric, so it is the picture that is mirrored, and not its latent.
            latent = self.host.encode_pixels(pixels.flip(-1) if mirrored else pixels)[0]
            self.add_latent(latent, missing[key][0].path.name, key)
            count(done, len(missing))
        return keys

    def add_masks(self, fittings: Sequence[Fitting], count: Counter) -> list[str]:
        """The key of each mask, cropped to its picture's bucket."""
        keys = [digest(LAYOUT, "mask", file.digest, bucket) for file, bucket in fittings]
        missing = self._missing(keys, fittings, "mask")
        loaded = _read_ahead(_load_mask, missing.values())
        for done, (key, mask) in enumerate(zip(missing, loaded, strict=True), 1):
            self._write(key, "A mask", mask=mask)
            count(done, len(missing))
        return keys

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key}.safetensors"

    def _missing(
        self, keys: list[str], fittings: Sequence[Fitting], tensor: str
    ) -> dict[str, Fitting]:
        pairs = zip(keys, fittings, strict=True)
        return {key: fitting for key, fitting in pairs if not self._shape(key, tensor)}

    def _shape(self, key: str, tensor: str) -> list[int] | None:
        """A cached tensor's shape, from the header. None if its file is absent or cut short."""
        try:
            with safe_open(self._path(key), "pt") as file:
                return file.get_slice(tensor).get_shape()
        except (SafetensorError, OSError):
            return None

    def _write(self, key: str, what: str, **tensors: Tensor) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise SBAError(
                f"{what} is not finite. The encoder probably overflows in fp16: run it in fp32 "
                "(in ComfyUI, start with --fp32-vae or --fp32-text-enc)."
            )
        write_tensors(self._path(key), tensors, {}, durable=False)


def _load_pixels(file: PictureFile, bucket: Size) -> Tensor:
    return to_pixels(fitted(file.read(), bucket))


def _load_mask(file: PictureFile, bucket: Size) -> Tensor:
    mask = fitted_mask(file.read(), (bucket[0] // 8, bucket[1] // 8))
    return to_pixels(mask.convert("RGB"))[0, :1]


def _read_ahead(
    load: Callable[[PictureFile, Size], Tensor], fittings: Iterable[Fitting]
) -> Iterator[Tensor]:
    """Each result in order, with only a few in memory. `Executor.map` would hold them all."""
    with ThreadPoolExecutor(READERS) as pool:
        pending: deque[Future[Tensor]] = deque()
        for fitting in fittings:
            pending.append(pool.submit(load, *fitting))
            if len(pending) > READERS:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()

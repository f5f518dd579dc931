"""Reads an SDXL LoRA of any usual kind and naming, and says what is wrong with other files."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import SBAError, some_of
from ..file_format import DTYPES
from ..storage import parse_json, read_header, read_tensors
from .pieces import ALPHA, DOWN, Pieces, by_layer, scale_of, split_key

OTHER_MODELS = {
    r"double_blocks|single_blocks|single_transformer_blocks": "Flux",
    r"joint_blocks|add_[qkv]_proj": "SD3 or another diffusion transformer",
}
OTHER_TEXT_WIDTHS = {768: "SD 1.5", 1024: "SD 2"}
FIRST_LEVEL_ATTENTION = re.compile(
    r"(input_blocks\.[12]|output_blocks\.(9|10|11))\.1\.(proj|trans)"
)
MAX_SCALE = 10_000  # of alpha / rank. Trainers give about 1, and fp16 ends at 65,504.


@dataclass(frozen=True, eq=False)
class Lora:
    name: str  # of its file
    layers: dict[str, Pieces]  # by ComfyUI's names
    strays: list[str]  # tensors that change no layer, which Load LoRA passes over too


def read_lora(path: Path, resnets_per_level: int | None = None) -> Lora:
    """`resnets_per_level` is the model's, where one is at hand. Diffusers' names depend on it."""
    if path.suffix.lower() not in (".safetensors", ".sft"):
        raise SBAError(f"{path.name} is not a .safetensors file, and pickles are never opened.")
    outline, _ = read_header(path)
    _check_is_lora(path.name, outline)
    resnets = resnets_per_level or _guess_resnets(outline)
    tensors, metadata = read_tensors(path)
    try:
        tensors |= _peft_alphas(tensors, _peft_config(path, metadata))
        layers, strays = by_layer(tensors, resnets)
        _check_is_for_sdxl(layers, strays)
        usable = {}
        for layer, pieces in sorted(layers.items()):
            if all(tensor.numel() for tensor in pieces.values()):  # Rank 0 changes nothing.
                usable[layer] = _checked(layer, pieces)
    except SBAError as error:
        raise SBAError(f"{path.name}: {error}") from None
    return Lora(path.name, usable, [key for key in strays if key in outline])


def _check_is_lora(name: str, outline: dict[str, Tensor]) -> None:
    """From the header alone, as the file may be a checkpoint of gigabytes."""
    keys = "\n".join(outline)
    if ".sba_down" in keys or "looks.0.gate" in keys:
        raise SBAError(
            f"{name} is an SBA adapter, not a LoRA. Put it in models/sba and use Adapter for SBA "
            "Mix, or `sba combine`."
        )
    if not any(map(split_key, outline)):
        raise SBAError(f"{name} is not a LoRA.")
    for pattern, model in OTHER_MODELS.items():
        if re.search(pattern, keys):
            raise SBAError(f"{name} is a LoRA for {model}, not for SDXL.")
    for key, tensor in outline.items():
        if tensor.ndim > 1 and not tensor.is_floating_point() and split_key(key):
            raise SBAError(
                f"{name} is packed into whole numbers, as fp4 and int8 files are. "
                "Use the LoRA's fp16, bf16 or fp8 file."
            )


def _check_is_for_sdxl(layers: dict[str, Pieces], strays: list[str]) -> None:
    for layer, pieces in layers.items():
        if layer.endswith((".attn2.to_k", ".attn2.to_v")):
            down = pieces.get(DOWN, pieces.get("hada_w1_b"))
            model = None if down is None else OTHER_TEXT_WIDTHS.get(down.shape[1])
            if model:
                raise SBAError(f"it is a LoRA for {model}, not for SDXL.")
    if any(map(FIRST_LEVEL_ATTENTION.match, layers)):
        raise SBAError("it is a LoRA for SD 1.5 or SD 2: SDXL has no attention in its first level.")
    unknown_layers = [key for key in strays if split_key(key) and not key.endswith(ALPHA)]
    if not layers or len(unknown_layers) > sum(map(len, layers.values())):
        example = some_of(unknown_layers or strays, 1)
        raise SBAError(f"it is a LoRA for another model, with tensors such as {example}.")


def _checked(layer: str, pieces: Pieces) -> Pieces:
    """The pieces in types that can be computed with, if their values are sound."""
    checked = {}
    for ending, tensor in pieces.items():
        if tensor.dtype not in DTYPES:
            is_fp8 = tensor.is_floating_point() and tensor.itemsize == 1
            tensor = tensor.half() if is_fp8 else tensor.float()
        if not all(map(math.isfinite, torch.aminmax(tensor))):
            raise SBAError(f"the {ending} of {layer} has values that are not finite.")
        checked[ending] = tensor
    for ending in checked.keys() & {DOWN, "hada_w1_b", "lokr_w1_b", "lokr_w2_b"}:
        rank = len(checked[ending])
        if abs(scale_of(checked, rank)) > MAX_SCALE:
            alpha = float(checked[ALPHA])
            raise SBAError(f"the alpha of {layer} is {alpha:g}, far too large for rank {rank}.")
    return checked


def _guess_resnets(tensors: dict[str, Tensor]) -> int:
    """SDXL and its relatives have 2. Only a model as small as the demo may have 1."""
    full_size = any({320, 640, 1280} & set(tensor.shape) for tensor in tensors.values())
    second = re.compile(r"down_blocks.\d.[a-z]+.1\D|up_blocks.\d.[a-z]+.2\D")
    return 2 if full_size or any(map(second.search, tensors)) else 1


def _peft_config(path: Path, metadata: dict[str, str]) -> dict[str, Any]:
    """PEFT keeps alpha out of the tensors: Diffusers puts it in the metadata, PEFT in a file."""
    beside = path.with_name("adapter_config.json")
    if path.stem == "adapter_model" and beside.is_file():
        config = parse_json(beside.read_text(encoding="utf-8-sig", errors="replace"))
        if not isinstance(config, dict):
            raise SBAError(f"{beside.name}, which lies beside it, is not a JSON object.")
        return {f"unet.{key}": value for key, value in config.items()}
    config = parse_json(metadata.get("lora_adapter_metadata"))
    return config if isinstance(config, dict) else {}


def _peft_alphas(tensors: dict[str, Tensor], config: dict[str, Any]) -> dict[str, Tensor]:
    """An alpha for each layer that has one only in PEFT's settings."""
    alphas = {}
    for key, tensor in tensors.items() if config else ():
        stem, ending = split_key(key) or ("", "")
        if ending != DOWN or f"{stem}.{ALPHA}" in tensors:
            continue
        try:
            alpha = _peft_alpha(config, stem, len(tensor))
        except (TypeError, ValueError, AttributeError, OverflowError):
            raise SBAError(f"the alpha of {some_of([stem])} is not a number.") from None
        alphas[f"{stem}.{ALPHA}"] = torch.tensor(alpha)
    return alphas


def _peft_alpha(config: dict[str, Any], stem: str, rank: int) -> float:
    model = stem.partition(".")[0] if stem.startswith("text_encoder") else "unet"

    def setting(key: str) -> Any:
        return config.get(f"{model}.{key}", config.get(key))

    alpha = setting("lora_alpha")
    # PEFT takes these as regular expressions. A stranger's are matched as plain endings.
    for ending, special in (setting("alpha_pattern") or {}).items():
        if f".{stem}".endswith(f".{ending}"):
            alpha = special
            break
    if alpha is None:
        return float(rank)
    return float(alpha) * (rank**0.5 if setting("use_rslora") else 1)

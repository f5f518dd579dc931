"""Reads an SDXL LoRA in any of the usual namings, and parts it into layers and a remainder."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import SBAError, some_of
from ..sdxl import target_set, to_host_name
from ..storage import parse_json, read_tensors

KEY = re.compile(
    r"(?P<stem>.+?)[._]"
    r"(?:(?:lora|lora_linear_layer)[._](?P<side>up|down|A|B)(?:\.\w+)?\.weight|(?P<alpha>alpha))"
)
UNET_PREFIX = re.compile(r"^(lora_unet_|lycoris_|diffusion_model\.|unet\.|base_model\.model\.)+")
SDXL_PART = re.compile(
    r"(input|output|down|up)_blocks|mid(dle)?_block|time_embed|label_emb|add_embedding|conv_|out\b"
    r"|out_\d|lora_te[12]?_text_|text_encoder(s|_2)?\."
)
OTHER_KINDS = {
    r"dora_scale|lora_magnitude": "a DoRA",
    r"\.hada_": "a LoHa",
    r"\.lokr_": "a LoKr",
    r"\.oft_": "an OFT",
    r"\.sba_down$": "an SBA adapter already",
    r"double_blocks|single_blocks|single_transformer_blocks": "a LoRA for Flux",
    r"joint_blocks|add_[qkv]_proj": "a LoRA for SD3 or another diffusion transformer",
}
OTHER_TEXT_WIDTHS = {768: "SD 1.5", 1024: "SD 2"}
LINEAR_PARTS = re.compile(
    r"(lora|lora_linear_layer)[._](up|B)(\.\w+)?\.weight$|\.(diff(_b)?|[wb]_norm)$"
)


@dataclass(frozen=True)
class Lora:
    name: str
    layers: dict[str, tuple[Tensor, Tensor, float]]  # A, B and their scale, by ComfyUI's name
    remainder: dict[str, Tensor]  # all else, as a LoRA file's tensors

    def scaled_remainder(self, strength: float) -> dict[str, Tensor]:
        return {
            key: tensor * strength if LINEAR_PARTS.search(key) else tensor
            for key, tensor in self.remainder.items()
        }


def read_lora(path: Path, resnets_per_level: int | None = None) -> Lora:
    """`resnets_per_level` is the model's, where one is at hand. Diffusers' names depend on it."""
    if path.suffix.lower() not in (".safetensors", ".sft"):
        raise SBAError(f"{path.name} is not a .safetensors file, and pickles are never opened.")
    tensors, metadata = read_tensors(path)
    # OneTrainer bundles textual inversions, which are no part of the LoRA. They go on unread.
    bundled = {key: tensors.pop(key) for key in list(tensors) if key.startswith("bundle_emb.")}
    _check_kind(path.name, tensors)
    tensors = {re.sub(r"^base_model\.model\.", "unet.", k): v for k, v in tensors.items()}
    parts: dict[str, dict[str, str]] = defaultdict(dict)
    for key in tensors:
        if match := KEY.fullmatch(key):
            side = match["side"] or "alpha"
            parts[match["stem"]][{"A": "down", "B": "up"}.get(side, side)] = key

    config = _peft_config(path, metadata)
    resnets = resnets_per_level or _guess_resnets(tensors)
    layers = {}
    for stem, keys in parts.items():
        if "down" not in keys or "up" not in keys:
            raise SBAError(f"{path.name}: {stem} lacks its up or down matrix.")
        down, up = tensors[keys["down"]], tensors[keys["up"]]
        if down.ndim < 2 or up.ndim < 2 or not 0 < len(down) == up.shape[1]:
            raise SBAError(f"{path.name}: the up and down matrices of {stem} don't match.")
        try:
            scale = float(tensors[keys["alpha"]]) / len(down) if "alpha" in keys else None
            scale = _peft_scale(config, stem, len(down)) if scale is None else scale
        except (TypeError, ValueError, RuntimeError, AttributeError):
            raise SBAError(f"{path.name}: the alpha of {stem} is not a number.") from None
        name = _host_name(stem, resnets)
        if name and target_set(name) and down.ndim == 2:
            if name in layers:
                raise SBAError(f"{path.name} holds two LoRAs for the layer {name}.")
            layers[name] = down, up, scale
            for key in keys.values():
                del tensors[key]
        elif "alpha" not in keys and scale != 1:  # The remainder's file has no PEFT settings.
            tensors[keys["up"]] = up * scale
    return Lora(path.name, layers, tensors | bundled)


def _check_kind(name: str, tensors: dict[str, Tensor]) -> None:
    def refuse(kind: str) -> SBAError:
        return SBAError(f"{name} is {kind}. Only plain LoRAs for SDXL can become an adapter.")

    keys = "\n".join(tensors)
    for pattern, kind in OTHER_KINDS.items():
        if re.search(pattern, keys, re.MULTILINE):
            raise refuse(kind)
    if not any(KEY.fullmatch(key) or LINEAR_PARTS.search(key) for key in tensors):
        raise refuse("not a LoRA")
    if strange := [key for key in tensors if not SDXL_PART.match(UNET_PREFIX.sub("", key))]:
        raise refuse(f"a LoRA for another model, with tensors such as {some_of(strange, 1)}")
    for key, tensor in tensors.items():
        reads_text = re.search(r"attn2[._](processor\.)?to_[kv].*[._](down|A)\b", key)
        if reads_text and tensor.ndim == 2 and tensor.shape[1] in OTHER_TEXT_WIDTHS:
            raise refuse(f"a LoRA for {OTHER_TEXT_WIDTHS[tensor.shape[1]]}")
        if not tensor.numel() or not float(tensor.float().abs().max()) < float("inf"):
            raise SBAError(f"{name}: tensor {key} is empty or has values that are not finite.")


def _dotted(stem: str) -> str:
    """Undoes kohya's underscores, and the attention processors of old Diffusers."""
    name = re.sub(r"_(?=\d)|(?<=\d)_|(?<=ff)_|(?<=mid_block)_", ".", UNET_PREFIX.sub("", stem))
    return re.sub(r"to_out$", "to_out.0", name.replace(".processor.", "."))


def _host_name(stem: str, resnets: int) -> str | None:
    name = _dotted(stem)
    if name.startswith(("input_blocks.", "middle_block.", "output_blocks.")):
        return name
    return to_host_name(name, resnets)


def _guess_resnets(tensors: dict[str, Tensor]) -> int:
    """SDXL and its relatives have 2. Only a model as small as the demo may have 1."""
    full_size = any({640, 1280} & set(tensor.shape) for tensor in tensors.values())
    second = re.compile(r"down_blocks.\d.[a-z]+.1\D|up_blocks.\d.[a-z]+.2\D")
    return 2 if full_size or any(map(second.search, tensors)) else 1


def _peft_config(path: Path, metadata: dict[str, str]) -> dict[str, Any]:
    """PEFT keeps alpha out of the tensors: Diffusers puts it in the metadata, PEFT in a file."""
    beside = path.with_name("adapter_config.json")
    if path.stem == "adapter_model" and beside.is_file():
        config = parse_json(beside.read_text(encoding="utf-8-sig", errors="replace"))
        if not isinstance(config, dict):
            raise SBAError(f"{beside.name}, beside {path.name}, is not a JSON object.")
        return {f"unet.{key}": value for key, value in config.items()}
    config = parse_json(metadata.get("lora_adapter_metadata"))
    return config if isinstance(config, dict) else {}


def _peft_scale(config: dict[str, Any], stem: str, rank: int) -> float:
    part = "text_encoder" if stem.startswith("text_encoder") else "unet"
    part += "_2" if stem.startswith("text_encoder_2") else ""

    def value(key: str) -> Any:
        return config.get(f"{part}.{key}", config.get(key))

    # PEFT takes these as regular expressions. A stranger's are matched as plain endings.
    special = (
        a for end, a in (value("alpha_pattern") or {}).items() if f".{stem}".endswith(f".{end}")
    )
    alpha = next(special, value("lora_alpha"))
    return 1.0 if alpha is None else float(alpha) / rank ** (0.5 if value("use_rslora") else 1)

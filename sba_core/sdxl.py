"""What SDXL is to an adapter, in any host. Layers go by ComfyUI's names."""

import re
from collections.abc import Iterable

import torch
from torch import Tensor

FAMILY = "sdxl"
LAST_TIMESTEP = 999  # pure noise
PROMPT = "the prompt"  # what `input_of` calls the text encoders' output
TARGET_SETS = {
    "attention": re.compile(r"\.(attn[12]\.(to_[qkv]|to_out\.0)|proj_in|proj_out)$"),
    "feed_forward": re.compile(r"\.ff\.net\.(0\.proj|2)$"),
    "time": re.compile(r"\.emb_layers\.1$"),
}

DIFFUSERS_BLOCK = re.compile(
    r"(down_blocks|up_blocks|mid_block)(?:\.(\d+))?"
    r"\.(attentions|resnets|downsamplers|upsamplers)\.(\d+)\.(.+)"
)
DIFFUSERS_OUTER_LAYERS = {
    "conv_in": "input_blocks.0.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
}
DIFFUSERS_RESNET_LAYERS = {
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
    "time_emb_proj": "emb_layers.1",
}


def z_of(time: Tensor, pooled: Tensor) -> Tensor:
    """`z = [t ‖ c]` in fp32, from the time MLP's output and the pooled text, where `time` is."""
    return torch.cat([time.float(), pooled.to(time.device).float()], -1)


def progress_at(timestep: float) -> float:
    """The place in the schedule, from 0 at pure noise to 1 at the picture."""
    return 1 - timestep / LAST_TIMESTEP


def target_set(name: str) -> str | None:
    """The key of `TARGET_SETS` that a layer belongs to."""
    for key, pattern in TARGET_SETS.items():
        if pattern.search(name):
            return key
    return None


def select(names: Iterable[str], sets: Iterable[str]) -> list[str]:
    wanted = set(sets)
    return sorted(name for name in names if target_set(name) in wanted)


def block_of(name: str) -> str:
    """Such as `input_blocks.4`, `middle_block` or `output_blocks.0`."""
    parts = name.split(".", 2)
    return parts[0] if parts[0] == "middle_block" else ".".join(parts[:2])


def input_of(name: str) -> str:
    """A name for the tensor that a layer reads. Layers that share it can share work."""
    if name.endswith((".attn2.to_k", ".attn2.to_v")):
        return PROMPT
    if name.endswith((".attn1.to_q", ".attn1.to_k", ".attn1.to_v")):
        return name.rpartition(".")[0]
    return name


def to_host_name(name: str, resnets_per_level: int = 2) -> str | None:
    """ComfyUI's name for a layer that Diffusers calls `name`, or None if it is no such name.

    ComfyUI numbers the blocks of all levels in one row, with a resampler after each level.
    """
    match = DIFFUSERS_BLOCK.fullmatch(name)
    if not match:
        return DIFFUSERS_OUTER_LAYERS.get(name)
    path, level, kind, index, leaf = match.groups()
    first = int(level or 0) * (resnets_per_level + 1)
    if kind == "downsamplers":
        return f"input_blocks.{first + resnets_per_level + 1}.0.{leaf.replace('conv', 'op')}"
    if kind == "upsamplers":
        return f"output_blocks.{first + resnets_per_level}.2.{leaf}"
    attention = kind == "attentions"
    leaf = DIFFUSERS_RESNET_LAYERS.get(leaf, leaf)
    if path == "mid_block":
        return f"middle_block.{1 if attention else 2 * int(index)}.{leaf}"
    place = first + int(index)
    block = f"input_blocks.{place + 1}" if path == "down_blocks" else f"output_blocks.{place}"
    return f"{block}.{int(attention)}.{leaf}"

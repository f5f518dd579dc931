"""What SDXL is to an adapter, in any host. Layers go by ComfyUI's names."""

import re
from collections.abc import Iterable

TARGET_SETS = {
    "attention": re.compile(r"\.(attn[12]\.(to_[qkv]|to_out\.0)|proj_in|proj_out)$"),
    "feed_forward": re.compile(r"\.ff\.net\.(0\.proj|2)$"),
    "time": re.compile(r"\.emb_layers\.1$"),
}


def target_set(name: str) -> str | None:
    return next((key for key, pattern in TARGET_SETS.items() if pattern.search(name)), None)


def select(names: Iterable[str], sets: Iterable[str]) -> list[str]:
    wanted = set(sets)
    return sorted(name for name in names if target_set(name) in wanted)


def block_of(name: str) -> str:
    """`input_blocks.4`, `middle_block` or `output_blocks.0`."""
    parts = name.split(".")
    return parts[0] if parts[0] == "middle_block" else ".".join(parts[:2])


DIFFUSERS_BLOCK = re.compile(
    r"(down_blocks|up_blocks|mid_block)(?:\.(\d+))?\.(attentions|resnets)\.(\d+)\.(.+)"
)


def to_host_name(name: str, resnets_per_level: int = 2) -> str | None:
    """For a layer inside a transformer or a ResNet, and otherwise None.

    ComfyUI numbers the blocks of all levels in one row, with a resampler after each level.
    """
    if not (match := DIFFUSERS_BLOCK.fullmatch(name)):
        return None
    path, level, kind, index, leaf = match.groups()
    attention = int(kind == "attentions")
    leaf = "emb_layers.1" if leaf == "time_emb_proj" else leaf
    if path == "mid_block":
        return f"middle_block.{1 if attention else 2 * int(index)}.{leaf}"
    place = int(level or 0) * (resnets_per_level + 1) + int(index)
    block = f"input_blocks.{place + 1}" if path == "down_blocks" else f"output_blocks.{place}"
    return f"{block}.{attention}.{leaf}"

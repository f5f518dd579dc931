"""Diffusers' names for a UNet's layers, translated to ComfyUI's, which adapter files use."""

import re

BLOCK = re.compile(
    r"(down_blocks|up_blocks|mid_block)(?:\.(\d+))?\.(attentions|resnets)\.(\d+)\.(.+)"
)


def to_host_name(name: str, resnets_per_level: int = 2) -> str | None:
    """For a layer inside a transformer or a ResNet, and otherwise None.

    ComfyUI numbers the blocks of all levels in one row, with a resampler after each level.
    """
    if not (match := BLOCK.fullmatch(name)):
        return None
    path, level, kind, index, leaf = match.groups()
    attention = int(kind == "attentions")
    leaf = "emb_layers.1" if leaf == "time_emb_proj" else leaf
    if path == "mid_block":
        return f"middle_block.{1 if attention else 2 * int(index)}.{leaf}"
    place = int(level or 0) * (resnets_per_level + 1) + int(index)
    block = f"input_blocks.{place + 1}" if path == "down_blocks" else f"output_blocks.{place}"
    return f"{block}.{attention}.{leaf}"

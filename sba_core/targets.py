"""Which of a UNet's linear layers an adapter sits on, under ComfyUI's names."""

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

"""Every training setting, declared once. Node widgets and command flags are made from this."""

from dataclasses import dataclass, field, fields
from typing import Any

from ..adapter import MAX_BASES, MAX_RANK
from ..errors import SBAError
from ..formula import Activation

TARGET_CHOICES = (
    "attention",
    "attention+feed_forward",
    "attention+time",
    "attention+feed_forward+time",
)


def setting(default: Any, help: str, *allowed: Any, changeable: bool = False) -> Any:
    """`allowed` is a number's range or a text's choices.

    A changeable setting may differ when a run is resumed.
    """
    metadata = {"help": help, "allowed": allowed, "changeable": changeable}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    """Nodes show these in this order and workflows store values by place: add new ones last."""

    steps: int = setting(1000, "Optimiser steps.", 0, 1_000_000, changeable=True)
    rank: int = setting(8, "Rank of each layer's update.", 1, MAX_RANK)
    bases: int = setting(4, "Number of bases, and so of sliders.", 1, MAX_BASES)
    lr: float = setting(0.0, "Learning rate. 0 sets it by the model's width: 4e-4 on SDXL.", 0, 1)
    batch_size: int = setting(1, "Pictures in a step, for each process.", 1, 256)
    seed: int = setting(0, "The same seed gives the same adapter.", 0, 2**32 - 1)

    resolution: int = setting(0, "Side of the square bucket. 0 is the model's own.", 0, 4096)
    targets: str = setting("attention", "The layers to adapt.", *TARGET_CHOICES)
    activation: Activation = setting("silu", "Applied before the up-projection.", "silu", "none")
    gate: str = setting(
        "shared",
        "shared: one gate on 32 components of z. frequency: the same, begun with its bases from "
        "coarse to fine. author: a gate for each layer on the raw z.",
        "shared",
        "frequency",
        "author",
    )
    gate_lr: float = setting(3.0, "The gate's rate, as a multiple of lr. 0 freezes it.", 0, 100)
    sparsity: float = setting(0.0, "Penalty that makes each call use few bases. Try 0.01.", 0, 1)
    shared_bases: bool = setting(False, "One bank of bases for all layers.")
    adaptive_rank: bool = setting(False, "Move rank to the layers that need it, at the same size.")
    warmup: float = setting(0.05, "Part of the run over which the rate rises.", 0, 1)
    decay: str = setting("cosine", "How the rate falls.", "cosine", "linear", "none")
    clip_norm: float = setting(1.0, "Largest gradient norm. 0 is no clipping.", 0, 1000)
    accumulation: int = setting(1, "Batches added up in each step.", 1, 256)
    min_snr: float = setting(0.0, "Gamma of min-SNR loss weighting, such as 5. 0 is off.", 0, 100)
    noise_offset: float = setting(0.0, "Noise shared by a whole channel.", 0, 1)
    caption_dropout: float = setting(
        0.1, "Share of captions dropped: half to the empty text, half to zeros.", 0, 1
    )
    regularisation_weight: float = setting(1.0, "Loss weight of regularisation pictures.", 0, 10)
    holdout: float = setting(
        0.05, "Share of pictures kept for a held-out loss, if that makes 2 to 16.", 0, 0.5
    )
    precision: str = setting(
        "auto", "The model's number format. The adapter trains in fp32.",
        "auto", "bf16", "fp16", "fp32", changeable=True,
    )  # fmt: skip
    checkpointing: str = setting(
        "auto", "Gradient checkpointing. auto uses as little as memory allows.",
        "auto", "on", "off", changeable=True,
    )  # fmt: skip
    cuda_graphs: bool = setting(True, "Replay each step as a CUDA graph.", changeable=True)
    save_every: int = setting(
        250, "Steps between saves, held-out losses and samples.", 1, 1_000_000, changeable=True
    )
    samples: int = setting(1, "Sample pictures at each save.", 0, 16, changeable=True)
    sample_prompt: str = setting(
        "", "Prompt of the samples. Empty takes the dataset's captions.", changeable=True
    )

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, allowed = getattr(self, spec.name), spec.metadata["allowed"]
            if allowed and isinstance(value, str) and value not in allowed:
                raise SBAError(f"{spec.name} is {value!r}, not one of {', '.join(allowed)}.")
            if allowed and not isinstance(value, str) and not allowed[0] <= value <= allowed[1]:
                raise SBAError(f"{spec.name} is {value}, not {allowed[0]} to {allowed[1]}.")
        if self.adaptive_rank and (self.shared_bases or self.rank > MAX_RANK // 2):
            raise SBAError(
                f"adaptive_rank needs shared_bases off and a rank up to {MAX_RANK // 2}."
            )
        if 0 < self.resolution < 64:
            raise SBAError(f"resolution is {self.resolution}; the least is 64.")

    def fixed(self) -> dict[str, Any]:
        """The settings that a resumed run must share with its first part."""
        return {s.name: getattr(self, s.name) for s in fields(self) if not s.metadata["changeable"]}

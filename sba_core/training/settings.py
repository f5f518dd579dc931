"""Every training setting, declared once. Node widgets and command flags are made from this."""

from dataclasses import dataclass, field, fields
from typing import Any

from ..adapter import MAX_BASES, MAX_RANK
from ..errors import SBAError
from ..formula import Activation

MAX_STEPS = 1_000_000
TARGET_CHOICES = (
    "attention",
    "attention+feed_forward",
    "attention+time",
    "attention+feed_forward+time",
)


def setting(default: Any, help: str, *allowed: Any, changeable: bool = False) -> Any:
    """One field of `Settings`. `allowed` is a number's range or a text's choices.

    A changeable setting may differ when a run is resumed.
    """
    metadata = {"help": help, "allowed": allowed, "changeable": changeable}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    """Nodes show these in this order and workflows store values by place: add new ones last."""

    steps: int = setting(
        -1, "Training steps. -1 goes by the dataset: at batch 1, 500 for 20 pictures and "
        "about 1,000 for 80. With several looks it is their total.", -1, MAX_STEPS, changeable=True,
    )  # fmt: skip
    rank: int = setting(8, "How much a look can hold, as a LoRA's rank (dim).", 1, MAX_RANK)
    bases: int = setting(
        4, "The parts of a look, which its gate blends by step and prompt.", 1, MAX_BASES
    )
    lr: float = setting(
        0.0, "Learning rate. 0 chooses: 1e-3 on SDXL at rank 8 and 500 steps.", 0, 1
    )
    batch_size: int = setting(1, "Pictures in a step, on each card.", 1, 256)
    seed: int = setting(0, "The same seed gives the same adapter.", 0, 2**32 - 1)

    resolution: int = setting(0, "Side of the square bucket. 0 is the model's own.", 0, 4096)
    targets: str = setting(
        "attention",
        "The layers to train. Add feed_forward for a look that needs more, in a larger file.",
        *TARGET_CHOICES,
    )
    activation: Activation = setting(
        "silu", "silu is SBA's own. none, with one basis, trains a plain LoRA.", "silu", "none"
    )
    gate: str = setting(
        "shared",
        "What blends the bases. shared: one gate for all layers. frequency (experimental): the "
        "same, begun with its bases in order from early steps to late. author: a gate in each "
        "layer, as first described; it tends to settle on one basis.",
        "shared",
        "frequency",
        "author",
    )
    gate_lr: float = setting(3.0, "The gate's rate, as a multiple of lr. 0 freezes it.", 0, 100)
    sparsity: float = setting(
        0.0, "Experimental: pushes the gate to use one basis at a time. 0 is off.", 0, 1
    )
    shared_bases: bool = setting(
        False, "All layers of a new look share their bases. It turns adaptive_rank off."
    )
    adaptive_rank: bool = setting(
        True,
        "Moves a new look's rank to the layers that need it, at the same file size. "
        f"It works up to rank {MAX_RANK // 2}.",
    )
    warmup: float = setting(0.05, "Part of the run over which the rate rises.", 0, 1)
    decay: str = setting("linear", "How the rate falls.", "cosine", "linear", "none")
    clip_norm: float = setting(
        1.0, "Limits how hard one picture can pull, as max_grad_norm does. 0 is no limit.", 0, 1000
    )
    accumulation: int = setting(1, "Batches added up in each step.", 1, 256)
    min_snr: float = setting(0.0, "Gamma of min-SNR loss weighting, such as 5. 0 is off.", 0, 100)
    noise_offset: float = setting(
        0.0, "Offset noise, such as 0.04, for very dark or bright pictures.", 0, 1
    )
    caption_dropout: float = setting(0.1, "Share of pictures shown without their caption.", 0, 1)
    regularisation_weight: float = setting(1.0, "Loss weight of regularisation pictures.", 0, 10)
    holdout: float = setting(
        0.05, "Share of pictures kept out of training, to show when the look begins to copy: "
        "none or at least 2, and 16 at most.", 0, 0.5,
    )  # fmt: skip
    precision: str = setting(
        "auto", "The model's number format. The adapter trains in fp32.",
        "auto", "bf16", "fp16", "fp32", changeable=True,
    )  # fmt: skip
    checkpointing: str = setting(
        "auto", "Gradient checkpointing saves VRAM and costs time. auto uses as little as fits.",
        "auto", "on", "off", changeable=True,
    )  # fmt: skip
    cuda_graphs: bool = setting(
        True, "Saves time on NVIDIA and AMD cards, and takes more VRAM.", changeable=True
    )
    save_every: int = setting(
        250, "Steps between saves, held-out losses and samples.", 1, MAX_STEPS, changeable=True
    )
    samples: int = setting(
        1,
        "Sample pictures at each save: at least one for each prompt or look. 0 draws none.",
        0,
        16,
        changeable=True,
    )
    sample_prompt: str = setting(
        "", "Prompts of the samples, one on each line. Empty takes the dataset's captions.",
        changeable=True,
    )  # fmt: skip

    optimizer: str = setting(
        "muon", "muon needs fewer steps. adamw is what most LoRA trainers use.", "muon", "adamw"
    )
    epochs: int = setting(
        0, "Length in passes over the pictures, repeats counted, in place of steps. 0 uses steps.",
        0, 100_000, changeable=True,
    )  # fmt: skip
    keep_saves: int = setting(
        10, "How many of the run's saves are kept to compare.", 0, 1000, changeable=True
    )
    flip: bool = setting(
        False,
        "Mirror half of the pictures. Leave it off for lettering, or a character whose sides "
        "differ.",
    )
    tag_shuffle: bool = setting(False, "Shuffle each caption's tags, the parts between its commas.")
    tag_dropout: float = setting(
        0.0, "Share of each caption's tags that is left out, such as 0.1.", 0, 1
    )
    keep_tags: int = setting(
        0, "Tags at a caption's start that are never shuffled or left out. "
        "The trigger word is always kept.", 0, 1000,
    )  # fmt: skip
    unmasked_weight: float = setting(
        0.0, "How much is learnt where a picture's mask is black. 1 ignores the masks.", 0, 1
    )
    share_captions: bool = setting(
        False, "Store the captions' tags in the file, where anyone who gets it can read them.",
        changeable=True,
    )  # fmt: skip

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, allowed = getattr(self, spec.name), spec.metadata["allowed"]
            if not allowed:
                continue
            if isinstance(spec.default, str):
                if value not in allowed:
                    raise SBAError(f"{spec.name} is {value!r}, not one of {', '.join(allowed)}.")
            elif not allowed[0] <= value <= allowed[1]:
                raise SBAError(f"{spec.name} is {value}, not {allowed[0]} to {allowed[1]}.")
        if 0 < self.resolution < 64:
            raise SBAError(f"resolution is {self.resolution}; the least is 64.")

    def planned_steps(self, steps_in_epoch: int) -> int:
        """The length of a run in which one pass over the pictures takes `steps_in_epoch`.

        The default grows with the root of that, in fifties, and shows every picture at least once.
        AdamW gets twice as many steps.
        """
        if self.epochs:
            steps = self.epochs * steps_in_epoch
            if steps > MAX_STEPS:
                raise SBAError(
                    f"{self.epochs} epochs are {steps:,} steps; the most is {MAX_STEPS:,}."
                )
            return steps
        if self.steps >= 0:
            return self.steps
        steps = 50 * round((5 * steps_in_epoch) ** 0.5) * (2 if self.optimizer == "adamw" else 1)
        return min(max(steps, steps_in_epoch), MAX_STEPS)

    def fixed(self) -> dict[str, Any]:
        """The settings that a resumed run must share with its first part."""
        names = [spec.name for spec in fields(self) if not spec.metadata["changeable"]]
        return {name: getattr(self, name) for name in names}

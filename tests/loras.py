"""LoRA files' tensors of every kind, with random values that really act."""

import torch

from sba_core.adapter import weight_shape

KINDS = ["lora", "tucker", "loha", "tucker loha", "lokr", "dora", "oft", "boft", "glora", "diff"]
UNET_LAYERS = [
    "input_blocks.0.0",
    "input_blocks.1.0.in_layers.2",
    "input_blocks.2.0.op",
    "input_blocks.5.0.skip_connection",
    "input_blocks.3.1.proj_in",
    "middle_block.0.emb_layers.1",
    "middle_block.1.transformer_blocks.0.attn1.to_q",
    "middle_block.1.transformer_blocks.0.attn2.to_v",
    "middle_block.1.transformer_blocks.0.ff.net.0.proj",
    "output_blocks.1.2.conv",
    "time_embed.2",
    "label_emb.0.0",
]
TEXT_LAYERS = [f"text_model.encoder.layers.0.{name}" for name in ("self_attn.v_proj", "mlp.fc2")]


def draw(*shape, size=1.0):
    return size * torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5


def pieces_of(kind, shape, rank=2):
    """One layer's tensors, for a weight of this shape."""
    d_out, d_in, *kernel = shape
    ones = [1] * len(kernel)
    alpha = {"alpha": torch.tensor(1.5)}
    lora = alpha | {
        "lora_down.weight": draw(rank, d_in, *kernel),
        "lora_up.weight": draw(d_out, rank, *ones, size=0.2),
    }
    if kind == "tucker" and kernel:
        core = draw(rank, rank, *kernel)
        return lora | {"lora_down.weight": draw(rank, d_in, *ones), "lora_mid.weight": core}
    if kind.endswith("loha"):
        parts = dict(alpha)
        for half, size in ((1, 0.5), (2, d_in**0.5 / 2)):
            parts[f"hada_w{half}_a"] = draw(d_out, rank, size=size)
            parts[f"hada_w{half}_b"] = draw(rank, d_in, *kernel).flatten(1)
            if kind == "tucker loha" and kernel:
                parts[f"hada_w{half}_a"] = draw(d_out, rank, size=size / 2).T.contiguous()
                parts[f"hada_w{half}_b"] = draw(rank, d_in)
                parts[f"hada_t{half}"] = draw(rank, rank, *kernel)
        return parts
    if kind == "lokr":
        return {"lokr_w1": draw(2, 2), "lokr_w2": draw(d_out // 2, d_in // 2, *kernel, size=0.2)}
    if kind == "dora":
        return lora | {"dora_scale": 0.5 + 0.2 * torch.rand(d_out, 1, *ones)}
    if kind == "oft":
        return {"oft_blocks": draw(d_out // 4, 4, 4, size=0.2), "alpha": torch.tensor(0.0)}
    if kind == "boft":
        return {"oft_blocks": draw(1, d_out // 4, 4, 4, size=0.4), "alpha": torch.tensor(0.0)}
    if kind == "glora" and not kernel:
        sizes = {"a1": (d_in, rank), "a2": (rank, d_in), "b1": (d_out, rank), "b2": (rank, d_in)}
        return {f"{name}.weight": draw(*size, size=0.4) for name, size in sizes.items()}
    if kind == "diff":
        return {"diff": draw(*shape, size=0.1)}
    return lora


def named(stem, parts):
    return {f"{stem}.{ending}": tensor for ending, tensor in parts.items()}


def unet_tensors(linears, kind="lora", layers=UNET_LAYERS, rank=2, dotted=None):
    """In kohya's naming, or with dots after the prefix `dotted`."""
    tensors = {}
    for name in layers:
        stem = f"lora_unet_{name.replace('.', '_')}" if dotted is None else dotted + name
        tensors |= named(stem, pieces_of(kind, weight_shape(linears[name]), rank))
    return tensors


def text_tensors(kind="lora", width=32):
    """For both text encoders, in kohya's naming."""
    tensors = {}
    for prefix in ("lora_te1_", "lora_te2_"):
        for name in TEXT_LAYERS:
            parts = pieces_of(kind, (width, width))
            if "lora_up.weight" in parts:
                parts["lora_up.weight"] *= 10
            tensors |= named(prefix + name.replace(".", "_"), parts)
    return tensors


def norm_tensors():
    """For the demo model."""
    return {
        "diffusion_model.middle_block.1.norm.diff": torch.randn(128) / 5,
        "lora_unet_mid_block_resnets_0_norm1.w_norm": torch.randn(128) / 5,
        "lora_unet_mid_block_resnets_0_norm1.b_norm": torch.randn(128) / 5,
        "diffusion_model.middle_block.1.proj_in.diff_b": torch.randn(128) / 5,
    }

"""The many names that LoRA files have for SDXL's layers, to ComfyUI's and back to kohya's.

A text encoder's layers have names like `clip_l.transformer.text_model.encoder.layers.0.mlp.fc1`.
"""

import re

from ..sdxl import to_host_name

# Kohya writes underscores for dots, so the words that hold an underscore must be known.
WORD = re.compile(
    r"(?:input|output|down|up|transformer)_blocks|mid(?:dle)?_block|(?:in|out|emb)_layers"
    r"|skip_connection|proj_(?:in|out)|to_(?:[qkv]|out)|time_emb_proj|time_embed(?:ding)?"
    r"|label_emb|(?:add|class|token|position)_embedding|linear_[12]|conv_(?:shortcut|in|out|norm_out)"
    r"|text_model|text_projection|self_attn|(?:[qkv]|out)_proj|(?:final_)?layer_norm[12]?|[^._]+"
)
UNET_PREFIX = re.compile(
    r"^(lora_unet_|lycoris_|(model\.)?diffusion_model\.|unet\.|base_model\.model\.)+"
)
TEXT_PREFIXES = {
    "clip_g": re.compile(
        r"(lora_te2_|text_encoder_2\.|(text_encoders\.)?clip_g\.)(transformer\.)?"
    ),
    "clip_l": re.compile(r"(lora_te1?_|text_encoder\.|(text_encoders\.)?clip_l\.)(transformer\.)?"),
}
KOHYA_TEXT_PREFIXES = {"clip_l": "lora_te1_", "clip_g": "lora_te2_"}

TEXT_LINEAR = r"text_model\.encoder\.layers\.\d+\.(self_attn\.([qkv]|out)_proj|mlp\.fc[12])"
TEXT_LAYER = re.compile(
    rf"{TEXT_LINEAR}|text_projection|text_model\.(encoder\.layers\.\d+\.layer_norm[12]"
    r"|final_layer_norm|embeddings\.(token|position)_embedding)"
)
UNET_LAYER = re.compile(
    r"time_embed\.[02]|label_emb\.0\.[02]|out\.[02]|input_blocks\.0\.0"
    r"|((input|output)_blocks\.\d+|middle_block)\.\d\."
    r"(in_layers\.[02]|out_layers\.[03]|emb_layers\.1|skip_connection|op|conv|norm|proj_(in|out)"
    r"|transformer_blocks\.\d+\.(attn[12]\.(to_[qkv]|to_out\.0)|ff\.net\.(0\.proj|2)|norm[123]))"
)
THREE_BY_THREE = re.compile(
    r"^(input_blocks\.0\.0|out\.2)$|\.(in_layers\.2|out_layers\.3|op|conv)$"
)
DIFFUSERS_NORMS = {"norm1": "in_layers.0", "norm2": "out_layers.0"}


def layer_named(stem: str, resnets_per_level: int = 2) -> str | None:
    """ComfyUI's name for the layer that a file calls `stem`, or None if SDXL has no such layer."""
    for encoder, prefix in TEXT_PREFIXES.items():
        match = prefix.match(stem)
        if match:
            name = _dotted(stem[match.end() :])
            name = re.sub(r"^encoder\.", "text_model.encoder.", name)  # since Transformers 5
            return f"{encoder}.transformer.{name}" if TEXT_LAYER.fullmatch(name) else None
    name = _dotted(UNET_PREFIX.sub("", stem))
    name = re.sub(r"to_out$", "to_out.0", name.replace(".processor.", "."))
    name = _from_diffusers(name, resnets_per_level) or name
    return name if UNET_LAYER.fullmatch(name) else None


def kohya_stem(layer: str) -> str:
    """The name that most tools read. A text encoder's norms have only ComfyUI's."""
    if not is_text(layer):
        return "lora_unet_" + layer.replace(".", "_")
    encoder, _, name = layer.split(".", 2)
    if re.fullmatch(f"{TEXT_LINEAR}|text_projection", name):
        return KOHYA_TEXT_PREFIXES[encoder] + name.replace(".", "_")
    return f"text_encoders.{layer}"


def is_text(layer: str) -> bool:
    return layer.startswith("clip_")


def kernel_of(layer: str) -> tuple[int, ...]:
    """A convolution's height and width. A linear layer has none, whatever shape a file gives it."""
    if layer.endswith(".skip_connection"):
        return (1, 1)
    return (3, 3) if THREE_BY_THREE.search(layer) else ()


def is_linear_map(layer: str) -> bool:
    """Whether it is a linear layer or a convolution, and not a norm or an embedding."""
    return not re.search(r"norm\d?$|_layers\.0$|^out\.0$|_embedding$", layer)


def _dotted(name: str) -> str:
    return ".".join(WORD.findall(name))


def _from_diffusers(name: str, resnets_per_level: int) -> str | None:
    if name == "conv_norm_out":
        return "out.0"
    name = name.replace("class_embedding", "add_embedding")
    parent, _, leaf = name.rpartition(".")
    if ".resnets." in parent and leaf in DIFFUSERS_NORMS:
        name = f"{parent}.{DIFFUSERS_NORMS[leaf]}"
    return to_host_name(name, resnets_per_level)

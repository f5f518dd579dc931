"""An SDXL checkpoint in one file, as a Diffusers pipeline, with no download.

Such a file holds weights only. Diffusers would fetch SDXL's configuration and vocabulary from a
hub, so they are written here instead.
"""

import gzip
import json
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from diffusers import DDPMScheduler, StableDiffusionXLPipeline
from safetensors import safe_open
from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTokenizer

from ..errors import SBAError

MERGES = Path(__file__).with_name("clip_vocabulary") / "merges.txt.gz"
UNET_PREFIX = "model.diffusion_model."
PARTS = {
    "unet": ["diffusers", "UNet2DConditionModel"],
    "vae": ["diffusers", "AutoencoderKL"],
    "text_encoder": ["transformers", "CLIPTextModel"],
    "text_encoder_2": ["transformers", "CLIPTextModelWithProjection"],
    "tokenizer": ["transformers", "CLIPTokenizer"],
    "tokenizer_2": ["transformers", "CLIPTokenizer"],
    "scheduler": ["diffusers", "DDPMScheduler"],
}
# A weight that each part must have in the file, by the name that users know the part by.
NEEDED = {
    "VAE": "first_stage_model.encoder.conv_in.weight",
    "CLIP-L": "conditioner.embedders.0.transformer.text_model.embeddings.position_embedding.weight",
    "CLIP-G": "conditioner.embedders.1.model.positional_embedding",
}
UNET = {
    "sample_size": 128,
    "block_out_channels": [320, 640, 1280],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "layers_per_block": 2,
    "attention_head_dim": [5, 10, 20],  # Diffusers reads this as the number of heads.
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
VAE = {
    "sample_size": 1024,
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
    "scaling_factor": 0.13025,
}
CLIP_L = {
    "model_type": "clip_text_model",
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
    "hidden_act": "quick_gelu",
}
CLIP_G = {
    "model_type": "clip_text_model",
    "hidden_size": 1280,
    "intermediate_size": 5120,
    "num_attention_heads": 20,
    "num_hidden_layers": 32,
    "hidden_act": "gelu",
    "projection_dim": 1280,
}


def load_checkpoint(path: Path, dtype: torch.dtype) -> Any:
    """A `StableDiffusionXLPipeline`. A wrong file is refused from its header."""
    keys = checked_keys(path)
    configs = {
        "unet": UNET | transformer_depths(keys),
        "vae": VAE,
        "text_encoder": CLIP_L,
        "text_encoder_2": CLIP_G,
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_json(folder / "model_index.json", PARTS)
        for part, config in configs.items():
            write_json(folder / part / "config.json", config)
        tokenizer, tokenizer_2 = clip_tokenizers(folder / "tokenizer")
        pipeline = StableDiffusionXLPipeline.from_single_file(
            str(path),
            config=scratch,
            local_files_only=True,
            dtype=dtype,
            tokenizer=tokenizer,
            tokenizer_2=tokenizer_2,
            # Diffusers doesn't read the two marks that ComfyUI goes by.
            scheduler=sdxl_schedule("v_pred" in keys, {"v_pred", "ztsnr"} <= keys),
            add_watermarker=False,
        )
    for part in configs:
        for name, weight in getattr(pipeline, part).named_parameters():
            if weight.is_meta:
                raise SBAError(f"{path.name} is not a whole checkpoint: its {part} lacks {name}.")
    return pipeline


def checked_keys(path: Path) -> set[str]:
    """The names of a checkpoint's tensors, if it is one that can be used."""
    if path.suffix != ".safetensors":
        raise SBAError(f"{path.name} is not a .safetensors file, and pickles are never opened.")
    with safe_open(path, "pt") as file:
        keys = set(file.keys())
        first_layers = f"{UNET_PREFIX}input_blocks.0.0.weight", f"{UNET_PREFIX}label_emb.0.0.weight"
        if not keys.issuperset(first_layers):
            raise SBAError(f"{path.name} is not an SDXL checkpoint.")
        inputs = [file.get_slice(layer).get_shape()[1] for layer in first_layers]
    if inputs != [4, UNET["projection_class_embeddings_input_dim"]]:
        raise SBAError(f"{path.name} is a refiner or an inpainting model. Use its base model.")
    if keys & {"edm_mean", "edm_vpred.sigma_max"}:
        raise SBAError(f"{path.name} doesn't use SDXL's timesteps 0 to 999.")
    if any(key.endswith((".weight_scale", ".scale_weight", ".absmax")) for key in keys):
        raise SBAError(f"{path.name} is quantised. Use the checkpoint that it was made from.")
    for part, key in NEEDED.items():
        if key not in keys:
            raise SBAError(f"{path.name} is not a whole checkpoint: it has no {part}.")
    return keys


def transformer_depths(keys: Collection[str]) -> dict[str, Any]:
    """The part of the UNet's configuration in which SSD-1B and Vega differ from SDXL."""

    def depth(block: str) -> int:
        prefix = f"{UNET_PREFIX}{block}.1.transformer_blocks."
        return sum(key.startswith(prefix) and key.endswith(".norm1.weight") for key in keys)

    def depths(path: str, *numbers: int) -> list[int]:
        return [depth(f"{path}.{number}") for number in numbers]

    # The level with the most pixels has no transformers, and Diffusers ignores its 1.
    down = [1, depths("input_blocks", 4, 5), depths("input_blocks", 7, 8)]
    up = [depths("output_blocks", 0, 1, 2), depths("output_blocks", 3, 4, 5), 1]
    return {
        "transformer_layers_per_block": down,
        "reverse_transformer_layers_per_block": up,
        "mid_block_type": "UNetMidBlock2DCrossAttn" if depth("middle_block") else "UNetMidBlock2D",
    }


def clip_tokenizers(folder: Path) -> tuple[Any, Any]:
    """CLIP-L's tokenizer and CLIP-G's, which differ only in how they pad. Writes into `folder`.

    The vocabulary follows from the merges: each byte, each byte at a word's end, each merge's
    result, and the marks for a text's start and end.
    """
    merges = gzip.decompress(MERGES.read_bytes())
    letters = sorted(ByteLevel.alphabet())
    tokens = letters + [f"{letter}</w>" for letter in letters]
    tokens += [pair.replace(" ", "") for pair in merges.decode().splitlines()[1:]]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    write_json(folder / "vocab.json", {token: number for number, token in enumerate(tokens)})
    (folder / "merges.txt").write_bytes(merges)
    return (
        CLIPTokenizer.from_pretrained(folder, model_max_length=77),
        CLIPTokenizer.from_pretrained(folder, model_max_length=77, pad_token="!"),
    )


def sdxl_schedule(v_prediction: bool = False, zero_terminal_snr: bool = False) -> Any:
    return DDPMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        prediction_type="v_prediction" if v_prediction else "epsilon",
        rescale_betas_zero_snr=zero_terminal_snr,
    )


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value), encoding="utf-8")

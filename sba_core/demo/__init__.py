"""A 5M-parameter model of SDXL's architecture that draws shapes in landscapes."""

from pathlib import Path

UNET_FILE = Path(__file__).with_name("unet.safetensors")
DECODER_FILE = Path(__file__).with_name("decoder.safetensors")
ADAPTER_FOLDER = Path(__file__).with_name("adapters")
LORA_FOLDER = Path(__file__).with_name("loras")

NAME = "SBA demo model"
RESOLUTION = 192
GUIDANCE = 1.5  # It follows prompts with none, and much more makes it blotchy.
CHANNELS = (64, 64, 128)
CONTEXT_WIDTH = 64
POOLED_WIDTH = 1280

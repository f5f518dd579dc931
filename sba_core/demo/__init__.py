"""A 5M-parameter model of SDXL's architecture that draws shapes in landscapes."""

from pathlib import Path

UNET_FILE = Path(__file__).with_name("unet.safetensors")
DECODER_FILE = Path(__file__).with_name("decoder.safetensors")
ADAPTER_FOLDER = Path(__file__).with_name("adapters")

NAME = "SBA demo model"
RESOLUTION = 192
CHANNELS = (64, 64, 128)
CONTEXT_WIDTH = 64
POOLED_WIDTH = 1280

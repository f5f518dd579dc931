"""Against the host's own table of names, for the whole of SDXL."""

import pytest
import torch

from sba_core.adapter import linears_of, weight_shape
from sba_core.lora.names import is_linear_map, kernel_of, kohya_stem, layer_named
from tests.graph import real_clip

SDXL = {
    "image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 320,
    "channel_mult": [1, 2, 4], "num_res_blocks": [2, 2, 2], "context_dim": 2048,
    "transformer_depth": [0, 0, 2, 2, 10, 10], "transformer_depth_middle": 10,
    "transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10], "adm_in_channels": 2816,
    "num_classes": "sequential", "use_spatial_transformer": True, "legacy": False,
    "use_linear_in_transformer": True,
}  # fmt: skip


@pytest.fixture(scope="module")
def sdxl(demo):
    config = demo.host("supported_models").SDXL(SDXL)
    config.set_inference_dtype(torch.float16, None)
    return config.get_model({}, device=torch.device("meta"))


def test_every_name_that_load_lora_knows_leads_to_its_layer_and_back(demo, sdxl):
    encoders = real_clip().cond_stage_model
    table = demo.host("lora").model_lora_keys_unet(sdxl, {})
    table = demo.host("lora").model_lora_keys_clip(encoders, table)
    weights = {key for key in sdxl.state_dict() | encoders.state_dict() if key.endswith(".weight")}
    stems = [stem for stem, key in table.items() if key in weights and "prior" not in stem]
    assert len(stems) > 6000
    for stem in stems:
        layer = table[stem].removeprefix("diffusion_model.").removesuffix(".weight")
        assert layer_named(stem) == layer, stem
        assert table[kohya_stem(layer)] == table[stem]


def test_a_layers_name_tells_its_form(sdxl):
    linears = linears_of(sdxl.diffusion_model)
    for key in sdxl.diffusion_model.state_dict():
        name = key.rpartition(".")[0]
        assert is_linear_map(name) == (name in linears)
    for name, linear in linears.items():
        assert kernel_of(name) == weight_shape(linear)[2:]


@pytest.mark.parametrize(
    ("stem", "layer"),
    [
        ("unet.input_blocks.1.0.in_layers.2", "input_blocks.1.0.in_layers.2"),
        ("base_model.model.down_blocks.1.downsamplers.0.conv", "input_blocks.6.0.op"),
        ("clip_l.text_model.final_layer_norm", "clip_l.transformer.text_model.final_layer_norm"),
        ("clip_g.transformer.text_projection", "clip_g.transformer.text_projection"),
        ("lora_te3_encoder_block_0_layer_0_SelfAttention_q", None),
    ],
)
def test_names_that_load_lora_does_not_know(stem, layer):
    assert layer_named(stem) == layer

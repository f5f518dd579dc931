"""Host parts in a real, tiny SDXL pipeline, against the same LoRA merged into its weights."""

import pytest
import torch
from safetensors.torch import save_file

from sba_core.integrations.diffusers import attach, detach
from sba_core.integrations.diffusers_unet import unet_linears
from sba_core.lora.mixing import Tuning, combine, read_looks
from tests.adapters import assert_same_effect
from tests.loras import TEXT_LAYERS, text_tensors, unet_tensors
from tests.pipelines import latents_of, tiny_pipeline

LAYERS = ["input_blocks.1.0.in_layers.2", "middle_block.1.proj_in"]


@pytest.fixture
def pipeline(tmp_path):
    return tiny_pipeline(tmp_path)


def adapter_of(tensors, folder, **tuning):
    save_file(tensors, folder / "ink.safetensors")
    return combine([Tuning(**tuning).on(read_looks(folder / "ink.safetensors", 2))])


@torch.no_grad()
def merge(pipeline, tensors, strength, text_strength):
    modules = {}
    for name in LAYERS:
        modules[f"lora_unet_{name}"] = unet_linears(pipeline.unet)[name], strength
    for prefix, encoder in (("te1", pipeline.text_encoder), ("te2", pipeline.text_encoder_2)):
        for name in TEXT_LAYERS:
            inner = getattr(encoder, "text_model", encoder)
            module = inner.get_submodule(name.removeprefix("text_model."))
            modules[f"lora_{prefix}_{name}"] = module, text_strength
    for name, (module, scale) in modules.items():
        stem = name.replace(".", "_")
        up, down = (tensors[f"{stem}.lora_{side}.weight"].flatten(1) for side in ("up", "down"))
        module.weight += scale * 0.75 * (up @ down).view_as(module.weight)


def test_a_text_part_acts_on_each_calling_prompt_and_its_negative(pipeline, tmp_path, caplog):
    tensors = unet_tensors(unet_linears(pipeline.unet), layers=LAYERS) | text_tensors(width=16)
    prompts, negatives = ["a cat, ink", "a dog"], {"negative_prompt": ["blurry", "dark"]}
    base = latents_of(pipeline, prompts, **negatives)
    attached = attach(pipeline, adapter_of(tensors, tmp_path, text_strength=0.5, words="ink"))
    attached.set(strength=0.8)
    ours = latents_of(pipeline, prompts, **negatives)
    attached.set(sliders=[0])
    assert latents_of(pipeline, prompts, **negatives).equal(base)
    detach(pipeline)

    merge(pipeline, tensors, 0.8, 0.4)
    assert_same_effect(ours[0], latents_of(pipeline, prompts, **negatives)[0], base[0])
    torch.testing.assert_close(ours[1], base[1])
    assert "left out" not in caplog.text


def test_what_diffusers_leaves_out_is_said(pipeline, tmp_path, caplog):
    linears = unet_linears(pipeline.unet)
    attach(pipeline, adapter_of(unet_tensors(linears, "dora", LAYERS), tmp_path))
    assert "ink: 2 layers are left out (DoRA)" in caplog.text
    detach(pipeline)

    context, _, pooled, _ = pipeline.encode_prompt("a cat")
    adapter = adapter_of(text_tensors(width=16), tmp_path)
    attach(pipeline, adapter, end_percent=0.5)
    assert "can't follow a schedule" in caplog.text
    latents_of(pipeline, None, prompt_embeds=context, pooled_prompt_embeds=pooled)
    assert "left out of embeddings made elsewhere" in caplog.text
    attach(pipeline.unet, adapter)
    assert "Give attach the whole pipeline" in caplog.text

"""Mixing and exporting, against the host's own Load LoRA."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from sba_core.cli.main import main
from sba_core.demo.unet import build_unet
from sba_core.file_format import load_adapter
from sba_core.gates.study import TIMESTEPS, logits_over, z_grid
from tests.adapters import assert_same_effect

CONV = "lora_unet_input_blocks_1_0_in_layers_2"


def remainder():
    return {
        f"{CONV}.lora_down.weight": torch.randn(2, 64, 3, 3) / 30,
        f"{CONV}.lora_up.weight": torch.randn(64, 2, 1, 1) / 20,
        "diffusion_model.middle_block.1.norm.diff": torch.randn(128) / 5,
        "diffusion_model.middle_block.1.proj_in.diff_b": torch.randn(128) / 5,
    }


def mix(demo, *entries):
    chain = ()
    for entry in entries:
        (chain,) = demo.comfy.SBAMixEntry(loras=chain, **entry)
    return demo.comfy.MixLoRAsAsSBA(model=demo.model, clip=demo.clip, loras=chain)


def chained(demo, *loras):
    model = demo.model
    for name, strength in loras:
        (model,) = demo.comfy.LoraLoaderModelOnly(
            model=model, lora_name=name, strength_model=strength
        )
    return model


def test_a_mix_equals_chained_load_loras_and_so_does_its_saved_copy(demo, comfy):
    some = dict(list(demo.sizes.items())[::3])
    one = demo.lora(rank=[2, 6], seed=1, extra=remainder(), dtype=torch.float16)
    two = demo.lora(some, rank=8, seed=2, alpha=16.0, dtype=torch.bfloat16)
    expected = demo.sample(chained(demo, (one, 0.7), (two, -0.5)))
    model, _, adapter = mix(
        demo, {"lora_name": one, "strength": 0.7}, {"lora_name": two, "strength": -0.5}
    )
    assert "4 tensors act as an ordinary LoRA" in comfy.ui["sba_text"][-1]
    assert_same_effect(demo.sample(model), expected, demo.base)

    comfy.SaveSBAAdapter(
        adapter=adapter, name="mixes/two", basis_names="\nsecond", trigger_words="sks"
    )
    saved = load_adapter(comfy.base / "models/sba/mixes/two.safetensors")
    (rest,) = json.loads(saved.metadata["sba.remainders"])
    assert rest in comfy.ui["sba_text"][0]
    assert saved.labels == (one.removesuffix(".safetensors"), "second")
    reloaded = demo.load("mixes/two.safetensors", chained(demo, (rest, 1)))
    assert_same_effect(demo.sample(reloaded), expected, demo.base)
    with pytest.raises(ValueError, match="exists already"):
        comfy.SaveSBAAdapter(adapter=adapter, name="mixes/two")


@pytest.mark.parametrize("name", ["../up", "/etc/x", "a/../../b", "C:\\x", "", "nul"])
def test_save_stays_in_its_folder(demo, comfy, name):
    with pytest.raises(ValueError, match="not a plain name"):
        comfy.SaveSBAAdapter(adapter=demo.adapter(), name=name)


def test_each_slider_scales_one_lora_and_merges_nothing(demo, comfy):
    one, two = demo.lora(seed=1), demo.lora(seed=2)
    model, _, adapter = mix(demo, {"lora_name": one}, {"lora_name": two, "strength": 0.5})
    (moved,) = comfy.ApplySBAAdapter(model=model, adapter=adapter, basis_1=0.25, basis_2=3)
    assert_same_effect(
        demo.sample(moved), demo.sample(chained(demo, (one, 0.25), (two, 1.5))), demo.base
    )
    assert moved.patches_uuid == model.patches_uuid
    (muted,) = comfy.ApplySBAAdapter(model=model, adapter=adapter, strength=0)
    assert torch.equal(demo.sample(muted), demo.base)


def test_a_lora_from_the_hosts_trainer_imports_with_no_model(demo, comfy, tmp_path):
    inputs = {"model": [demo.model], "latents": [{"samples": torch.randn(1, 4, 8, 8)}]}
    lora, *_ = comfy.TrainLoraNode(
        **inputs,
        positive=[demo.text("a star")],
        steps=[2],
        learning_rate=[0.003],
        training_dtype=["fp32"],
        gradient_checkpointing=[False],
    )
    loras = comfy.base / "models" / "loras"
    save_file(lora, loras / "host.safetensors")
    main(["import-lora", str(loras / "host.safetensors"), "--output", str(loras / "h.safetensors")])
    (loras / "h.safetensors").rename(comfy.base / "models/sba/h.safetensors")
    imported = demo.load("h.safetensors", chained(demo, ("h.host.remainder.safetensors", 1)))
    assert_same_effect(
        demo.sample(imported), demo.sample(chained(demo, ("host.safetensors", 1))), demo.base
    )


@pytest.mark.parametrize("damage", ["none", "fp8", "noise"])
def test_a_hand_over_holds_when_the_time_mlp_is_disturbed(demo, comfy, host, damage):
    name = demo.lora()
    *_, adapter = mix(
        demo, {"lora_name": name, "end_percent": 0.4}, {"lora_name": name, "start_percent": 0.4}
    )
    unet = build_unet().requires_grad_(False)
    unet.load_state_dict(host.unet.state_dict())
    for weight in unet.time_embedding.parameters():
        if damage == "fp8":
            weight.copy_(weight.to(torch.float8_e4m3fn))
        if damage == "noise":
            weight += 0.05 * weight.std() * torch.randn_like(weight)
    grid = z_grid(unet.time_embedding(unet.time_proj(TIMESTEPS)), torch.randn(1, 1280))
    first = torch.sigmoid(30 * (0.4 - torch.linspace(0, 1, 21)))
    miss = logits_over(adapter.gate, grid)[0, :, 0].sigmoid() - torch.stack([first, 1 - first], 1)
    assert miss.abs().mean() < 0.02 and miss.abs().max() < 0.12


def test_a_prompt_calls_a_lora_and_gate_prompt_gives_it_its_usual_strength(demo, comfy):
    name = "sba_demo_ink.safetensors"
    model, _, adapter = mix(demo, {"lora_name": name, "prompt": "woodcut"})
    calling, guided = demo.text("a red heart in the meadow, woodcut"), {"cfg": 7.0, "steps": 1}
    base = demo.sample(demo.model, calling, **guided)
    usual = demo.sample(chained(demo, (name, 1)), calling, **guided)
    assert (demo.sample(model, calling, **guided) - base).norm() > 1.2 * (usual - base).norm()
    (steady,) = comfy.ApplySBAAdapter(model=model, adapter=adapter, gate_prompt=calling)
    assert_same_effect(demo.sample(steady, calling, **guided), usual, base, 0.05)
    uncalled = demo.sample(model, **guided) - demo.sample(demo.model, **guided)
    assert uncalled.norm() < 0.1 * (usual - base).norm()


def export(demo, adapter, name, **values):
    (latent,) = demo.comfy.EmptyLatentImage(width=128, height=128)
    shared = {
        "model": demo.model,
        "clip": demo.clip,
        "latent": latent,
        "prompts": "a red heart in the meadow",
    }
    return demo.comfy.ExportSBAAsLoRA(adapter=adapter, name=name, **shared, **values)[0]


def test_a_static_adapter_exports_without_loss_to_the_host_and_to_diffusers(demo, comfy, host):
    adapter = demo.adapter(activation="none", gate="constant")
    values = {"strength": 0.8, "basis_2": 3.0}
    assert (
        export(
            demo,
            demo.comfy.LoadSBAAdapter(model=demo.model, adapter_name=adapter.name)[1],
            "still",
            **values,
        )
        < 0.02
    )
    exported = chained(demo, ("still.safetensors", 1))
    assert_same_effect(
        demo.sample(exported), demo.sample(demo.load(adapter, **values)), demo.base, 0.1
    )

    from diffusers import StableDiffusionXLPipeline as Pipeline

    unet, tensors = build_unet(), load_file(comfy.base / "models/loras/still.safetensors")
    Pipeline.load_lora_into_unet(*Pipeline.lora_state_dict(tensors, unet_config=unet.config), unet)
    assert sum(name.endswith("lora_A") for name, _ in unet.named_modules()) == len(adapter.layers)


def test_export_reports_what_it_loses_and_keeps_most_of_a_style(demo, comfy):
    solo = {"basis_1": 0.0, "basis_2": 0.0, "basis_3": 1.0, "basis_4": 0.0}
    model, adapter = comfy.LoadSBAAdapter(
        model=demo.model, adapter_name="demo_styles.safetensors", **solo
    )
    assert 0 < export(demo, adapter, "neon", **solo) < 0.5
    assert "It loses" in comfy.ui["sba_text"][0]
    samples = (
        demo.sample(m, side=128)
        for m in (chained(demo, ("neon.safetensors", 1)), model, demo.model)
    )
    assert_same_effect(*samples, tolerance=0.5)

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.utils import get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from sba_core.cli.main import main
from sba_core.errors import SBAError
from sba_core.file_format import load_adapter
from sba_core.integrations.diffusers import attach
from sba_core.integrations.diffusers_unet import unet_linears
from sba_core.lora.reading import read_lora
from tests.adapters import assert_same_effect, sizes_of, write_lora
from tests.pipelines import latents_of, tiny_pipeline
from tests.runs import pictures

OUT = "input_blocks.8.1.transformer_blocks.9.attn1.to_out.0"
DIFFUSERS_OUT = "down_blocks.2.attentions.1.transformer_blocks.9.attn1"


def pair(stem, down=".lora_down.weight", up=".lora_up.weight", d_in=1280):
    return {stem + down: torch.ones(4, d_in), stem + up: torch.ones(1280, 4)}


@pytest.mark.parametrize(
    ("tensors", "layer"),
    [
        (pair("lora_unet_" + OUT.replace(".", "_")), OUT),
        (pair(f"lora_unet_{DIFFUSERS_OUT}.to_out.0".replace(".", "_")), OUT),
        (pair(f"diffusion_model.{OUT}"), OUT),
        (pair(f"unet.{DIFFUSERS_OUT}.to_out.0", ".lora.down.weight", ".lora.up.weight"), OUT),
        (
            pair(f"unet.{DIFFUSERS_OUT}.processor.to_out", "_lora.down.weight", "_lora.up.weight"),
            OUT,
        ),
        (
            pair(f"{DIFFUSERS_OUT}.to_out.0", ".lora_A.default.weight", ".lora_B.default.weight"),
            OUT,
        ),
        (pair("lora_unet_mid_block_attentions_0_proj_in"), "middle_block.1.proj_in"),
        (pair("lora_unet_up_blocks_1_resnets_0_time_emb_proj"), "output_blocks.3.0.emb_layers.1"),
        (pair("lora_unet_middle_block_2_emb_layers_1"), "middle_block.2.emb_layers.1"),
        (
            pair("lora_unet_output_blocks_0_1_transformer_blocks_0_ff_net_0_proj"),
            "output_blocks.0.1.transformer_blocks.0.ff.net.0.proj",
        ),
    ],
)
def test_the_names_that_sdxl_loras_have(tmp_path, tensors, layer):
    save_file(tensors, tmp_path / "a.safetensors")
    lora = read_lora(tmp_path / "a.safetensors")
    assert (list(lora.layers), lora.remainder) == ([layer], {})


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (pair(f"diffusion_model.{OUT}") | {"x.dora_scale": torch.ones(1)}, "DoRA"),
        ({"lora_unet_middle_block_1_proj_in.hada_w1_a": torch.ones(1)}, "LoHa"),
        ({"lora_unet_middle_block_1_proj_in.lokr_w1": torch.ones(1)}, "LoKr"),
        (pair("lora_unet_double_blocks_0_img_attn_proj"), "Flux"),
        (
            pair("lora_unet_mid_block_attentions_0_transformer_blocks_0_attn2_to_k", d_in=768),
            "SD 1.5",
        ),
        (pair("diffusion_model.blocks.0.self_attn.q"), "another model"),
        ({"weight": torch.ones(1)}, "not a LoRA"),
        ({f"diffusion_model.{OUT}.lora_up.weight": torch.ones(4, 4)}, "lacks its up or down"),
        (pair(f"diffusion_model.{OUT}") | {f"diffusion_model.{OUT}.alpha": torch.ones(2)}, "alpha"),
        (
            pair(f"diffusion_model.{OUT}")
            | {f"diffusion_model.{OUT}.alpha": torch.tensor(torch.nan)},
            "not finite",
        ),
    ],
)
def test_other_things_are_named_for_what_they_are(tmp_path, tensors, cause):
    save_file(tensors, tmp_path / "a.safetensors")
    with pytest.raises(SBAError, match=f"a.safetensors.*{cause}"):
        read_lora(tmp_path / "a.safetensors")


def test_bundled_embeddings_stay_in_the_remainder(tmp_path):
    bundle = {"bundle_emb.sks.clip_l": torch.ones(1, 768)}
    save_file(pair(f"diffusion_model.{OUT}") | bundle, tmp_path / "a.safetensors")
    assert read_lora(tmp_path / "a.safetensors").remainder.keys() == bundle.keys()


@pytest.mark.parametrize("saver", ["PEFT", "Diffusers"])
def test_a_real_peft_lora_comes_through_with_its_alphas_and_its_remainder(tmp_path, saver):
    config = LoraConfig(
        r=4,
        lora_alpha=2,
        rank_pattern={"to_v": 2},
        alpha_pattern={"to_k": 6},
        init_lora_weights=False,
        target_modules=["to_q", "to_k", "to_v", "ff.net.2", "time_emb_proj", "conv1"],
    )
    trained, plain = tiny_pipeline(tmp_path), tiny_pipeline(tmp_path)
    model, base = get_peft_model(trained.unet, config), latents_of(plain)
    if saver == "PEFT":
        model.save_pretrained(tmp_path / "lora")
    else:
        state = {
            k.removeprefix("base_model.model."): v
            for k, v in get_peft_model_state_dict(model).items()
        }
        trained.save_lora_weights(
            tmp_path / "lora", state, unet_lora_adapter_metadata=config.to_dict()
        )
    (file,) = (tmp_path / "lora").glob("*.safetensors")
    main(["import-lora", str(file), "--output", str(tmp_path / "a.safetensors")])

    adapter = load_adapter(tmp_path / "a.safetensors")
    (remainder,) = json.loads(adapter.metadata["sba.remainders"])
    assert all(".conv1." in key for key in load_file(tmp_path / remainder))
    plain.load_lora_weights(tmp_path / remainder)
    attach(plain, adapter)
    assert_same_effect(latents_of(plain), latents_of(trained), base)

    with pytest.raises(SystemExit, match="exists already"):
        main(["import-lora", str(file), "--output", str(tmp_path / "a.safetensors")])


@pytest.mark.parametrize("activation", ["silu", "none"])
def test_the_command_starts_from_a_lora_exactly_and_the_bases_then_part(tmp_path, activation):
    pipeline = tiny_pipeline(tmp_path)
    pipeline.save_pretrained(tmp_path / "model")
    conv = "lora_unet_middle_block_0_in_layers_2"
    extra = {
        f"{conv}.lora_down.weight": torch.randn(2, 32, 3, 3) / 9,
        f"{conv}.lora_up.weight": torch.randn(32, 2, 1, 1),
    }
    extra[f"{conv}.alpha"] = torch.tensor(1.0)
    write_lora(
        tmp_path / "lora.safetensors", sizes_of(unet_linears(pipeline.unet)), [2, 3], extra=extra
    )
    flags = {
        "model": tmp_path / "model",
        "data": pictures(tmp_path / "data"),
        "cache": tmp_path / "cache",
        "start-from": tmp_path / "lora.safetensors",
        "activation": activation,
        "samples": 0,
    }
    for steps in (0, 5):
        flags |= {"steps": steps, "output": tmp_path / f"{steps}.safetensors"}
        main(["train", *(f"--{key}={value}" for key, value in flags.items())])

    base, start = latents_of(pipeline), tiny_pipeline(tmp_path)
    pipeline.load_lora_weights(tmp_path / "lora.safetensors")
    start.load_lora_weights(tmp_path / "0.lora.remainder.safetensors")
    attach(start, tmp_path / "0.safetensors")
    assert_same_effect(latents_of(start), latents_of(pipeline), base)
    assert load_adapter(tmp_path / "5.safetensors").gate.weight.abs().max() > 1e-3

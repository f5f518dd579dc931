import pytest
from peft import LoraConfig, get_peft_model
from peft.utils import get_peft_model_state_dict

from sba_core.cli.main import main
from sba_core.integrations.diffusers import attach
from tests.adapters import assert_same_effect
from tests.pipelines import latents_of, tiny_pipeline
from tests.release import RELEASE


@pytest.mark.parametrize("saver", ["PEFT", "Diffusers"])
def test_a_real_peft_lora_comes_through_whole_with_its_alphas(tmp_path, saver):
    config = LoraConfig(
        r=4,
        lora_alpha=2,
        rank_pattern={"to_v": 2},
        alpha_pattern={"to_k": 6},
        init_lora_weights=False,
        target_modules=["to_q", "to_k", "to_v", "ff.net.2", "time_emb_proj", "conv1", "linear_1"],
    )
    trained, plain = tiny_pipeline(tmp_path), tiny_pipeline(tmp_path)
    model, base = get_peft_model(trained.unet, config), latents_of(plain)
    if saver == "PEFT":
        model.save_pretrained(tmp_path / "lora")
    else:
        state = {}
        for key, tensor in get_peft_model_state_dict(model).items():
            state[key.removeprefix("base_model.model.")] = tensor
        trained.save_lora_weights(
            tmp_path / "lora", state, unet_lora_adapter_metadata=config.to_dict()
        )
    (file,) = (tmp_path / "lora").glob("*.safetensors")
    main(["import-lora", str(file), "--output", str(tmp_path / "a.safetensors")])

    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["a.safetensors"]
    attach(plain, tmp_path / "a.safetensors")
    assert_same_effect(latents_of(plain), latents_of(trained), base)


@pytest.mark.parametrize(
    ("strengths", "cause"), [(["nan"], "strength is nan"), (["1", "2"], "1 LoRAs and 2 strengths")]
)
def test_wrong_strengths_are_refused(tmp_path, strengths, cause):
    lora, output = RELEASE / "loras" / "plain.safetensors", tmp_path / "a.safetensors"
    with pytest.raises(SystemExit, match=cause):
        main(["import-lora", str(lora), f"--output={output}", "--strengths", *strengths])
    assert not output.exists()

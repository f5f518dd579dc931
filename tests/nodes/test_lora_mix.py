"""Mixes, against the host's own Load LoRA."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from sba_core.cli.main import main
from sba_core.file_format import load_adapter
from tests.adapters import assert_same_effect
from tests.graph import PROMPT
from tests.loras import KINDS, UNET_LAYERS, norm_tensors, text_tensors, unet_tensors
from tests.mixes import Mixer
from tests.release import RELEASE

CALLING = f"{PROMPT}, woodcut"


@pytest.fixture(scope="module")
def mixer(demo):
    return Mixer(demo)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_equals_load_lora_when_called_and_is_otherwise_wholly_off(mixer, kind):
    name = mixer.whole(kind)
    pair, adapter = mixer.mix({"lora_name": name, "strength": 0.8, "prompt": "woodcut"})
    base = mixer.draw(None, CALLING)
    halved = mixer.applied(adapter, pair, basis_1=0.5)
    expected = mixer.draw(mixer.loaded(name, 0.4), CALLING)
    assert_same_effect(mixer.draw(halved, CALLING), expected, base)
    assert mixer.draw(mixer.applied(adapter, pair, basis_1=0), CALLING).equal(base)
    assert mixer.draw(pair).equal(mixer.draw())
    unmerged = kind in ("lora", "tucker", "loha", "tucker loha")
    assert (not pair[0].patches) == unmerged


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["lora", "loha"])
def test_short_numbers_count_as_load_lora_takes_them(mixer, demo, kind, dtype):
    tensors = unet_tensors(demo.linears, kind) | text_tensors(kind) | norm_tensors()
    name = mixer.file({key: tensor.to(dtype) for key, tensor in tensors.items()})
    pair, _ = mixer.mix(name)
    assert_same_effect(mixer.draw(pair), mixer.draw(mixer.loaded(name)), mixer.draw(), 5e-3)


def test_diffusers_names_and_a_four_dimensional_projection_equal_load_lora(mixer, demo):
    to_diffusers = demo.host("utils").unet_to_diffusers(demo.model.model.model_config.unet_config)
    stems = {host: "unet." + theirs for theirs, host in to_diffusers.items()}
    tensors = {}
    for key, tensor in unet_tensors(demo.linears, dotted="").items():
        layer = next(name for name in UNET_LAYERS if key.startswith(f"{name}."))
        stem = stems[f"{layer}.weight"].removesuffix(".weight").replace(".to_", ".processor.to_")
        flat = layer.endswith("proj_in") and tensor.ndim
        tensors[key.replace(layer, stem)] = tensor[..., None, None] if flat else tensor
    name = mixer.file(tensors)
    pair, adapter = mixer.mix(name)
    assert set(adapter.looks[0].layers) == set(UNET_LAYERS)
    assert_same_effect(mixer.draw(pair), mixer.draw(mixer.loaded(name)), mixer.draw())


def test_what_changes_no_layer_of_this_model_is_named(mixer, demo, caplog):
    tensors = unet_tensors(demo.linears)
    deeper = {key.replace("blocks_0", "blocks_7"): t.clone() for key, t in tensors.items()}
    deeper = {key: tensor for key, tensor in deeper.items() if "attn1" in key}
    far_text = {key.replace("_0_", "_9_"): tensor for key, tensor in text_tensors().items()}
    name = mixer.file(tensors | deeper | far_text | {"v_pred": torch.empty(0)})
    pair, _ = mixer.mix(name)
    for part in ("v_pred", "transformer_blocks.7.attn1", "layers.9.mlp"):
        assert part in caplog.text
    assert_same_effect(mixer.draw(pair), mixer.draw(mixer.loaded(name)), mixer.draw())


def test_a_mix_equals_chained_load_loras_and_so_does_its_one_saved_file(mixer, demo, comfy):
    dora, lokr = mixer.whole("dora"), mixer.whole("lokr")
    locon = mixer.file(unet_tensors(demo.linears) | text_tensors() | norm_tensors())
    chain = mixer.loaded(dora, -0.5, on=mixer.loaded(lokr, 0.6))
    expected = mixer.draw(mixer.loaded(locon, 0.7, 0.35, on=chain))
    pair, adapter = mixer.mix(
        {"lora_name": lokr, "strength": 0.6},
        {"lora_name": dora, "strength": -0.5},
        {"lora_name": locon, "strength": 0.7, "text_strength": 0.5},
    )
    assert_same_effect(mixer.draw(pair), expected, mixer.draw())

    loras = set(mixer.folder.iterdir())
    comfy.SaveSBAAdapter(adapter=adapter, name="mixes/three")
    assert set(mixer.folder.iterdir()) == loras
    model, _, clip = comfy.LoadSBAAdapter(
        model=demo.model, clip=mixer.plain[1], adapter_name="mixes/three.safetensors"
    )
    assert_same_effect(mixer.draw((model, clip)), expected, mixer.draw())


def test_a_dora_keeps_its_place_among_load_lora_nodes_or_the_mix_says_so(mixer, caplog):
    dora, plain = mixer.whole("dora"), mixer.whole()
    pair, _ = mixer.mix(dora)
    expected = mixer.draw(mixer.loaded(plain, on=mixer.loaded(dora)))
    assert_same_effect(mixer.draw(mixer.loaded(plain, on=pair)), expected, mixer.draw())
    assert not caplog.text
    mixer.mix(plain, dora)
    assert f"Load LoRA with {dora.removesuffix('.safetensors')} first" in caplog.text


def test_moving_an_unmerged_looks_slider_merges_nothing(mixer, demo):
    pair, adapter = mixer.mix(mixer.whole("lokr"), demo.lora())
    first, other, merged = (
        mixer.applied(adapter, pair, **sliders)[0].patches_uuid
        for sliders in ({}, {"basis_2": 0.5}, {"basis_1": 0.5})
    )
    assert first == other != merged


def test_apply_without_clip_also_takes_over_the_text_parts_of_the_mixs_clip(mixer, comfy, caplog):
    name = mixer.whole("dora")
    (model, clip), adapter = mixer.mix(name)
    (half,) = comfy.ApplySBAAdapter(model=model, adapter=adapter, basis_1=0.5)[:1]
    assert_same_effect(mixer.draw((half, clip)), mixer.draw(mixer.loaded(name, 0.5)), mixer.draw())
    (off,) = comfy.ApplySBAAdapter(model=model, adapter=adapter, basis_1=0)[:1]
    assert mixer.draw((off, clip)).equal(mixer.draw())
    assert "Left out" not in caplog.text


def test_a_text_part_is_said_to_be_left_out_without_the_nodes_clip(mixer, demo, caplog):
    name = mixer.whole()
    (model, _), adapter = mixer.mix(name)
    mixer.applied(adapter, (demo.model, None))
    assert "text encoder part" in caplog.text and "Connect CLIP" in caplog.text
    picture = mixer.draw((model, mixer.plain[1]))
    assert "weren't encoded with the SBA node's CLIP" in caplog.text
    assert_same_effect(picture, mixer.draw(mixer.loaded(name, 1, 0)), mixer.draw())


def test_a_text_part_acts_on_calling_prompts_through_later_clones_and_concat(mixer, demo, comfy):
    name = mixer.whole()
    (model, clip), _ = mixer.mix({"lora_name": name, "prompt": "woodcut"})
    pairs = (model, clip), mixer.loaded(name), mixer.plain
    pictures, contexts = [], []
    for model, clip in pairs:
        (clip,) = comfy.CLIPSetLastLayer(clip=clip, stop_at_clip_layer=-1)
        meadow, woodcut = demo.text(PROMPT, clip), demo.text("woodcut", clip)
        (joined,) = comfy.ConditioningConcat(conditioning_to=meadow, conditioning_from=woodcut)
        pictures.append(demo.sample(model, joined, demo.text("", clip), steps=1, cfg=7.0))
        contexts.append((meadow[0][0], woodcut[0][0]))
    assert_same_effect(*pictures)
    ours, loaded, plain = contexts
    assert ours[0].equal(plain[0]) and ours[1].equal(loaded[1]) and not ours[1].equal(plain[1])


def test_the_sheet_shows_the_true_base_and_each_look_alone(mixer, demo, comfy, monkeypatch):
    names = mixer.whole("lokr"), mixer.whole()
    (model, clip), adapter = mixer.mix(names[0], {"lora_name": names[1], "prompt": "woodcut"})
    latents, decode = [], demo.vae.decode
    monkeypatch.setattr(demo.vae, "decode", lambda x: latents.append(x) or decode(x))
    comfy.SBABasisSheet(
        model=model,
        adapter=adapter,
        positive=demo.text(PROMPT, clip),
        negative=demo.text("blurry", clip),
        latent=comfy.EmptyLatentImage(width=64, height=64)[0],
        vae=demo.vae,
        steps=1,
        cfg=7.0,
    )
    base, adapted, *alone = latents
    assert base.equal(mixer.draw())
    for picture, name in zip([adapted, *alone], [names[0], *names], strict=True):
        assert_same_effect(picture, mixer.draw(mixer.loaded(name)), base)


def test_a_merged_look_follows_block_weights_and_gate_override(mixer, demo, comfy):
    tensors = unet_tensors(demo.linears, "lokr", UNET_LAYERS[:-2])
    down = mixer.file({key: tensor for key, tensor in tensors.items() if "input" in key})
    _, adapter = mixer.mix({"lora_name": mixer.file(tensors), "prompt": "woodcut"})
    (weights,) = comfy.SBABlockWeights(down=2, middle=0, up=0)
    pair = mixer.applied(adapter, block_weights=weights, gate_override=0.25)
    assert_same_effect(mixer.draw(pair), mixer.draw(mixer.loaded(down, 0.5)), mixer.draw())


def test_what_a_merged_look_cannot_follow_is_said_before_sampling(mixer, demo, comfy, caplog):
    dora = mixer.whole("dora")
    with pytest.raises(ValueError, match=r"DoRA.*can't follow start_percent"):
        mixer.mix({"lora_name": dora, "end_percent": 0.5})
    mixer.mix({"lora_name": mixer.whole(), "end_percent": 0.5})
    assert "(text encoders) can't follow start_percent" in caplog.text

    pair, adapter = mixer.mix({"lora_name": dora, "prompt": "woodcut"})
    with pytest.raises(ValueError, match="negative prompt alone"):
        mixer.draw(pair, negative="woodcut")
    comfy.SaveSBAAdapter(adapter=adapter, name="dora")
    with pytest.raises(ValueError, match="SBA hook can't"):
        comfy.CreateSBAHook(adapter_name="dora.safetensors")


def test_a_merged_look_follows_its_words_beside_a_hook(mixer, demo, comfy):
    (model, clip), _ = mixer.mix({"lora_name": mixer.whole("dora"), "prompt": "woodcut"})
    (hooks,) = comfy.CreateSBAHook(adapter_name=demo.adapter().name)
    hooked = demo.host("hooks").set_hooks_for_conditioning(demo.text(PROMPT, clip), hooks)
    with_mix, without = (
        demo.sample(m, hooked, demo.text("", clip), steps=1) for m in (model, demo.model)
    )
    assert with_mix.equal(without)


def test_a_hand_over_equals_two_samplers_with_a_lora_each(mixer, demo, comfy):
    names = [mixer.file(unet_tensors(demo.linears)) for _ in range(2)]
    pair, _ = mixer.mix(
        {"lora_name": names[0], "end_percent": 0.4, "fade": 0},
        {"lora_name": names[1], "start_percent": 0.4, "fade": 0},
    )
    text = demo.text(PROMPT, mixer.plain[1])
    (latent,) = comfy.EmptyLatentImage(width=64, height=64)
    for step, name in enumerate(names):
        (latent,) = comfy.KSamplerAdvanced(
            model=mixer.loaded(name)[0],
            add_noise="disable" if step else "enable",
            steps=2,
            cfg=1.0,
            positive=text,
            negative=text,
            latent_image=latent,
            start_at_step=step,
            end_at_step=step + 1,
            return_with_leftover_noise="enable",
        )
    settings = {"steps": 2, "cfg": 1.0}
    assert_same_effect(mixer.draw(pair, **settings), latent["samples"], mixer.draw(**settings))


def test_an_adapters_looks_join_a_mix_with_their_words_at_the_entrys_strength(mixer, demo, comfy):
    file = demo.adapter(
        demo.look(name="a", words="woodcut"), demo.look(name="a", words="oil", seed=1)
    )
    lora = mixer.whole()
    pair, adapter = mixer.mix({"adapter_name": file.name, "strength": 0.5}, lora)
    assert adapter.slider_names == ("a 1", "a 2", lora.removesuffix(".safetensors"))
    model, clip = mixer.loaded(lora)
    model, _, clip = comfy.LoadSBAAdapter(
        model=model, clip=clip, adapter_name=file.name, strength=0.5
    )
    pictures = [mixer.draw(each, CALLING) for each in (pair, (model, clip), mixer.loaded(lora))]
    assert_same_effect(*pictures)


def test_a_released_mix_joins_with_its_remainder_or_names_it(mixer, demo, comfy, caplog):
    remainder = "mix.locon.remainder.safetensors"
    (mixer.folder / remainder).unlink(missing_ok=True)
    shutil.copy(RELEASE / "adapters/mix.safetensors", comfy.base / "models/sba/old.safetensors")
    with pytest.raises(ValueError, match=f"needs {remainder}"):
        mixer.mix({"adapter_name": "old.safetensors"})
    shutil.copy(RELEASE / "loras" / remainder, mixer.folder)
    pair, adapter = mixer.mix({"adapter_name": "old.safetensors"})
    model, clip = mixer.loaded(remainder)
    expected = mixer.draw((demo.load("old.safetensors", model), clip))
    assert f"is in {remainder}" in caplog.text
    assert_same_effect(mixer.draw(pair), expected, mixer.draw())
    assert mixer.draw(mixer.applied(adapter, pair, strength=0)).equal(mixer.draw())


@pytest.mark.parametrize("widget", ["strength", "text_strength", "fade", "end_percent"])
def test_an_entry_refuses_nan(demo, comfy, widget):
    with pytest.raises(ValueError, match=f"{widget} is nan"):
        comfy.SBAMixEntry(lora_name=demo.lora(), **{widget: float("nan")})


def test_a_lora_from_the_hosts_trainer_imports_with_no_model(mixer, demo, comfy):
    lora, *_ = comfy.TrainLoraNode(
        model=[demo.model],
        latents=[{"samples": torch.randn(1, 4, 8, 8)}],
        positive=[demo.text("a star")],
        steps=[2],
        learning_rate=[0.003],
        training_dtype=["fp32"],
        gradient_checkpointing=[False],
    )
    source, output = mixer.folder / "host.safetensors", comfy.base / "models/sba/host.safetensors"
    save_file(lora, source)
    main(["import-lora", str(source), "--output", str(output)])
    assert set(load_adapter(output).looks[0].layers) == set(demo.linears)
    pair = demo.load(output.name), mixer.plain[1]
    assert_same_effect(mixer.draw(pair), mixer.draw(mixer.loaded(source.name)), mixer.draw())

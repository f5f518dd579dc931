"""Every node on the card, under dynamic VRAM. Pictures must be those that the CPU gives in fp32."""

import logging
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from scripts.pretend_card.state import card
from tests.adapters import assert_same_effect
from tests.graph import real_clip
from tests.loras import norm_tensors, text_tensors, unet_tensors
from tests.runs import pictures

HALVES = [pytest.param(torch.float16, id="fp16"), pytest.param(torch.bfloat16, id="bf16")]
TOLERANCE = {torch.float16: 0.03, torch.bfloat16: 0.2}  # of what the adapter changes
ONE_STEP = {"steps": 1}


@pytest.fixture(params=HALVES)
def dtype(request):
    return request.param


@pytest.fixture
def check_against_cpu(demo, model_in, dtype):
    """Checks a function from a MODEL to a latent."""

    def check(picture_of):
        on_cpu = model_in(torch.float32, on_cpu=True)
        base = demo.sample(on_cpu, **ONE_STEP)
        assert_same_effect(picture_of(model_in(dtype)), picture_of(on_cpu), base, TOLERANCE[dtype])

    return check


@pytest.fixture(scope="module")
def empty(comfy):
    return comfy.EmptyLatentImage(width=64, height=64)[0]


@pytest.fixture(scope="module")
def dataset(comfy):
    pictures(comfy.base / "input" / "blue")
    return comfy.SBADataset(folder="blue")[0]


@pytest.fixture(scope="module")
def clip(demo):
    with pytest.MonkeyPatch.context() as patch:  # Dynamic VRAM builds layers with no weights.
        patch.setattr(demo.host("memory_management"), "aimdo_enabled", False)
        clip = real_clip()
    assert clip.patcher.load_device.type == "cuda"
    return clip


def loaded(demo, model, **options):
    """The MODEL and the SBA_ADAPTER of a random adapter."""
    return demo.comfy.LoadSBAAdapter(model=model, adapter_name=demo.adapter(**options).name)[:2]


def train(demo, model, dataset, settings, **inputs):
    """The SBA_ADAPTER and the losses."""
    comfy = demo.comfy
    (more,) = comfy.SBATrainingSettings(**{"resolution": 64, "samples": 0} | settings)
    inputs = {"name": "trained", "steps": 4, "rank": 2, "if_exists": "overwrite"} | inputs
    adapter, losses, *_ = comfy.TrainSBAAdapter(
        model=model, clip=demo.clip, vae=demo.vae, dataset=dataset, settings=more, **inputs
    )
    return adapter, losses["loss"]


@pytest.mark.usefixtures("card")
def test_the_host_takes_its_nvidia_branches(demo, model_in):
    management = demo.host("model_management")
    assert management.is_nvidia() and model_in(torch.float16).is_dynamic()
    demo.sample(model_in(torch.float16), **ONE_STEP)
    assert model_in(torch.float16).loaded_size() > 0


def test_stacked_adapters_with_every_control(demo, comfy, check_against_cpu):
    first = demo.adapter(sets=("attention", "feed_forward", "time"))
    _, second = loaded(demo, demo.model, gate="per layer", seed=1)
    (blocks,) = comfy.SBABlockWeights(down=0.5, up=1.5)

    def picture_of(model):
        model = demo.load(first, model, basis_1=2, gate_override=0.3, block_weights=blocks)
        model = comfy.ApplySBAAdapter(model=model, adapter=second, gate_prompt=demo.text("ink"))[0]
        return demo.sample(model, **ONE_STEP)

    check_against_cpu(picture_of)


def test_words_are_heard_through_a_real_clip(demo, comfy, model_in, clip):
    """The negative prompt names a look of its own, so that the rows of one call differ."""
    looks = [demo.look(name=word, words=word, seed=len(word)) for word in ("ink", "neon")]
    name = demo.adapter(*looks).name

    def picture_of(model, prompt, negative):
        model, _, hearing = comfy.LoadSBAAdapter(model=model, clip=clip, adapter_name=name)
        return demo.draw(model, hearing, prompt, negative, **ONE_STEP)

    on_card = model_in(torch.float16)
    on_cpu = model_in(torch.float32, on_cpu=True)
    uncalled = picture_of(on_card, "a pink heart", "")
    assert torch.equal(uncalled, demo.draw(on_card, clip, "a pink heart", **ONE_STEP))
    prompts = "a heart, ink", "neon"
    base = demo.draw(on_cpu, clip, *prompts, **ONE_STEP)
    assert_same_effect(picture_of(on_card, *prompts), picture_of(on_cpu, *prompts), base, 0.03)


def test_an_adapter_on_one_conditioning(demo, comfy, check_against_cpu):
    (hooks,) = comfy.CreateSBAHook(adapter_name=demo.adapter().name)
    (hooked,) = comfy.ConditioningSetProperties(cond_NEW=demo.text("a red heart"), hooks=hooks)
    check_against_cpu(lambda model: demo.sample(model, hooked, **ONE_STEP))


@pytest.mark.parametrize(("dtype", "kind"), [(torch.float16, "dora"), (torch.bfloat16, "loha")])
def test_a_saved_mix_equals_load_lora(demo, comfy, model_in, clip, dtype, kind):
    """With convolutions, norms, text encoders, and a kind that only the host can apply."""
    plain = {"model": model_in(dtype), "clip": clip}
    plain_lora = demo.lora(extra=unet_tensors(demo.linears) | text_tensors() | norm_tensors())
    merged = f"{kind}.safetensors"
    save_file(unet_tensors(demo.linears, kind), comfy.base / "models" / "loras" / merged)
    adapter = demo.adapter()

    (entries,) = comfy.SBAMixAdapter(adapter_name=adapter.name)
    model, encoder = demo.load(adapter, plain["model"]), clip
    for name in (merged, plain_lora):
        (entries,) = comfy.SBAMixEntry(lora_name=name, strength=0.7, loras=entries)
        strengths = {"strength_model": 0.7, "strength_clip": 0.7}
        model, encoder = comfy.LoraLoader(model=model, clip=encoder, lora_name=name, **strengths)
    *_, mix = comfy.MixLoRAsAsSBA(**plain, loras=entries)
    comfy.SaveSBAAdapter(adapter=mix, name="mix", overwrite=True)
    mixed, _, hearing = comfy.LoadSBAAdapter(**plain, adapter_name="mix.safetensors")

    pairs = (mixed, hearing), (model, encoder), plain.values()
    actual, expected, base = (demo.draw(*pair, "a star", cfg=1.0, **ONE_STEP) for pair in pairs)
    assert_same_effect(actual, expected, base, TOLERANCE[dtype])


def test_an_adapter_outlives_an_unload_and_leaves_the_base_as_it_was(demo, model_in):
    model = model_in(torch.float16)
    adapted, _ = loaded(demo, model)
    before = [demo.sample(one, **ONE_STEP) for one in (model, adapted)]
    demo.host("model_management").unload_all_models()
    assert torch.equal(demo.sample(adapted, **ONE_STEP), before[1])
    assert torch.equal(demo.sample(model, **ONE_STEP), before[0])


def test_low_vram_mode_where_weights_stay_on_the_host(demo, model_in, monkeypatch):
    adapter = demo.adapter()
    expected = demo.sample(demo.load(adapter, model_in(torch.float16)), **ONE_STEP)
    base = demo.sample(model_in(torch.float16), **ONE_STEP)
    management = demo.host("model_management")
    monkeypatch.setattr(management, "vram_state", management.VRAMState.NO_VRAM)
    model = model_in(torch.float16, disable_dynamic=True)
    actual = demo.sample(demo.load(adapter, model), **ONE_STEP)
    assert model.model.diffusion_model.middle_block[1].proj_in.weight.device.type == "cpu"
    assert_same_effect(actual, expected, base, TOLERANCE[torch.float16])


def test_the_nodes_that_show_an_adapter(demo, comfy, model_in, dtype, empty):
    model, adapter = loaded(demo, model_in(dtype), bases=2)
    plots, _ = comfy.InspectSBAGates(model=model, clip=demo.clip, adapter=adapter, prompt="ink")
    prompts = {"positive": demo.text("a star"), "negative": demo.text("")}
    (sheet,) = comfy.SBABasisSheet(
        model=model, adapter=adapter, latent=empty, vae=demo.vae, **prompts, **ONE_STEP
    )
    models = {"model": model_in(dtype), "clip": demo.clip, "vae": demo.vae}
    (grid,) = comfy.CompareSBASaves(
        **models, latent=empty, adapter_name=adapter.name, prompts="a star", **ONE_STEP
    )
    for image in (plots, sheet, grid):
        assert image.device.type == "cpu" and image.std() > 0


def test_export(demo, comfy, model_in, dtype, empty, monkeypatch):
    monkeypatch.setattr(comfy.pack("nodes.bridge.exporting"), "STEPS", 1)
    monkeypatch.setattr(comfy.pack("sba_core.lora.fitting"), "ROUNDS", 2)
    model, adapter = loaded(demo, model_in(dtype), activation="none", size=0.3)
    lost = comfy.ExportSBAAsLoRA(
        model=model,
        clip=demo.clip,
        adapter=adapter,
        latent=empty,
        prompts="a star",
        overwrite=True,
        cfg=1.0,
    )[0]
    assert 0 < lost < 0.25


@pytest.fixture(scope="module")
def cpu_losses(demo, model_in, dataset):
    return train(demo, model_in(torch.float32, on_cpu=True), dataset, {})[1]


@pytest.mark.parametrize(("precision", "checkpointing"), [("fp16", "on"), ("bf16", "off")])
def test_training_replays_graphs_and_takes_the_cpus_steps(
    demo, model_in, dataset, cpu_losses, precision, checkpointing, replays, caplog
):
    settings = {"precision": precision, "checkpointing": checkpointing}
    with caplog.at_level(logging.WARNING, "sba"):
        _, losses = train(demo, model_in(torch.float16), dataset, settings)
    assert "without CUDA graphs" not in caplog.text
    assert len(replays) >= len(losses) - 1  # A step that overflows is not replayed.
    assert losses == pytest.approx(cpu_losses, rel=0.05)
    assert not card.pooled


def test_training_on_latents_from_a_lora_with_a_sample(demo, comfy, model_in, monkeypatch):
    reviewer = comfy.pack("sba_core.training.reviewer")
    monkeypatch.setattr(reviewer, "sample", partial(reviewer.sample, steps=1))
    latents = [{"samples": torch.randn(2, 4, 8, 8)}]
    (dataset,) = comfy.SBADatasetFromLatents(latents=latents, conditioning=[demo.text("a star")])
    model = model_in(torch.float16)
    (patched,) = comfy.LoraLoaderModelOnly(model=model, lora_name=demo.lora(seed=2))
    adapter, _ = train(demo, patched, dataset, {"samples": 1}, steps=1, start_from=demo.lora())
    assert len(comfy.ui["images"]) == 1
    applied = comfy.ApplySBAAdapter(model=model, adapter=adapter)[0]
    assert demo.sample(applied, **ONE_STEP).isfinite().all()


def test_the_tests_above_ran_every_node(comfy):
    nodes = comfy.nodes.NODE_CLASS_MAPPINGS
    ours = {name for name in nodes if getattr(nodes[name], "CATEGORY", "").startswith("SBA")}
    assert ours and ours - comfy.ran == set()

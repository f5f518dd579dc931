"""Sampling in a real, tiny SDXL pipeline."""

import gc
import inspect
import weakref

import pytest
import torch
from diffusers import StableDiffusionXLImg2ImgPipeline, UNet2DConditionModel
from peft import LoraConfig

from sba_core.adapter import Adapter, Gate, Layer, Look, weight_shape
from sba_core.errors import SBAError
from sba_core.integrations.diffusers import attach, detach, listen
from sba_core.integrations.diffusers_unet import unet_linears, z_width
from tests.adapters import assert_same_effect, literally, random_adapter, random_look, sizes_of
from tests.pipelines import latents_of, tiny_pipeline


@pytest.fixture
def pipeline(tmp_path):
    return tiny_pipeline(tmp_path)


def look_for(pipeline, **options):
    sizes = sizes_of(unet_linears(pipeline.unet), ("attention", "feed_forward", "time"))
    return random_look(sizes, z_width(pipeline.unet), **options)


def two_looks(pipeline):
    ink = look_for(pipeline, name="pen", words="ink")
    return Adapter((ink, look_for(pipeline, name="glow", words="neon", seed=1)))


def literal_latents(pipeline, look, prompt="a cat", negative=None, **controls):
    """With the positive prompt's pooled text on both rows."""
    unet, seen = pipeline.unet, {}
    unet.time_embedding.register_forward_hook(lambda _, __, t: seen.update(t=t))
    unet.add_embedding.register_forward_hook(lambda _, x, __: seen.update(c=x[0][[1, 1], :16]))

    def z_of(*_):
        return torch.cat([seen["t"], seen["c"]], 1)

    with literally(look, unet_linears(unet), z_of, **controls):
        return latents_of(pipeline, prompt, negative_prompt=negative)


def test_one_call_attaches_and_one_detaches(pipeline):
    look, base = look_for(pipeline), latents_of(pipeline)
    signatures = [inspect.signature(f) for f in (pipeline.unet.forward, pipeline.encode_prompt)]
    expected = literal_latents(pipeline, look, strength=1.5, override=0.5, sliders=[0, 2, 1])
    for strength in (1, 0.5):
        attach(pipeline, Adapter((look,)), strength, sliders=[0, 2], gate_override=0.5)
    assert_same_effect(latents_of(pipeline), expected, base)
    assert [
        inspect.signature(f) for f in (pipeline.unet.forward, pipeline.encode_prompt)
    ] == signatures

    held = weakref.ref(look)
    detach(pipeline)
    del look
    gc.collect()
    assert torch.equal(latents_of(pipeline), base)
    assert held() is None and "encode_prompt" not in vars(pipeline)


def test_each_prompt_of_a_batch_calls_its_own_looks(pipeline):
    adapter, prompts = two_looks(pipeline), ["a pink cat", "a cat, Ink", "neon"]
    noise = torch.randn(1, 4, 8, 8)

    def drawn(texts, each=1):
        latents = noise.repeat(len(texts) * each, 1, 1, 1)
        return latents_of(pipeline, texts, latents=latents, num_images_per_prompt=each)

    base, plain = drawn(prompts), drawn(prompts[:1])
    attach(pipeline, adapter)
    assert torch.equal(drawn(prompts[:1]), plain)
    together = drawn(prompts, each=2)[::2]
    torch.testing.assert_close(together[0], base[0], atol=1e-3, rtol=0)
    for i in (1, 2):
        assert_same_effect(together[i], drawn([prompts[i]])[0], base[i])


def test_the_negative_follows_and_its_own_words_act_on_it_alone(pipeline):
    adapter = two_looks(pipeline)
    base, expected = latents_of(pipeline, "ink"), literal_latents(pipeline, adapter.looks[0], "ink")
    handle = attach(pipeline, adapter)
    assert_same_effect(latents_of(pipeline, "ink"), expected, base)

    pushed = latents_of(pipeline, "a cat", negative_prompt="neon")
    handle.detach()
    base = latents_of(pipeline, "a cat", negative_prompt="neon")
    expected = literal_latents(pipeline, adapter.looks[1], negative="neon", strength=[1, 0])
    assert_same_effect(pushed, expected, base)


def test_words_are_known_from_the_pipelines_own_embeddings_and_no_others(pipeline):
    attach(pipeline, two_looks(pipeline))
    names = (
        "prompt_embeds",
        "negative_prompt_embeds",
        "pooled_prompt_embeds",
        "negative_pooled_prompt_embeds",
    )
    with torch.no_grad():
        embeddings = dict(zip(names, pipeline.encode_prompt("ink"), strict=True))
    assert torch.equal(latents_of(pipeline, None, **embeddings), latents_of(pipeline, "ink"))
    embeddings["prompt_embeds"] = embeddings["prompt_embeds"] * 1.1
    with pytest.raises(SBAError, match="unknown.*always_on"):
        latents_of(pipeline, None, **embeddings)


def test_a_second_pipeline_on_the_same_unet_is_never_taken_for_the_first(pipeline):
    attach(pipeline, two_looks(pipeline))
    start = latents_of(pipeline, "ink")
    second = StableDiffusionXLImg2ImgPipeline(**pipeline.components)
    with pytest.raises(SBAError, match="attach or listen"):
        latents_of(second, "neon", image=start, strength=0.5)
    listen(second)
    assert latents_of(second, "neon", image=start, strength=0.5).isfinite().all()


def test_the_handle_changes_settings_between_pictures(pipeline):
    adapter, base = two_looks(pipeline), latents_of(pipeline)
    expected = literal_latents(pipeline, adapter.looks[1], strength=-1)
    handle = attach(pipeline, adapter)
    assert torch.equal(latents_of(pipeline), base)
    handle.set(always_on=["glow"], sliders={"glow": -2})
    handle.set(strength=0.5)
    assert_same_effect(latents_of(pipeline), expected, base)
    handle.set(start_percent=0.9)
    late = latents_of(pipeline)
    assert 0 < (late - base).norm() < (expected - base).norm() / 2
    handle.set(strength=0)
    assert torch.equal(latents_of(pipeline), base)
    detach(pipeline)
    with pytest.raises(SBAError, match="detached"):
        handle.set(strength=1)
    with pytest.raises(SBAError, match="attach before listen"):
        listen(pipeline)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"block_weights": {"mid_block": 0}}, "no block 'mid_block'.*middle_block"),
        ({"gate_prompt": torch.ones(7)}, "16 numbers"),
        ({"sliders": {"oil": 1}}, "no slider 'oil'.*pen, glow"),
        ({"sliders": {"pen": 9}}, "pen is 9"),
        ({"always_on": [3]}, "no look 3"),
        ({"start_percent": 0.6, "end_percent": 0.2}, "in that order"),
    ],
)
def test_bad_arguments_are_refused_and_attach_nothing(pipeline, values, cause):
    with pytest.raises(SBAError, match=cause):
        attach(pipeline, two_looks(pipeline), **values)
    assert not hasattr(pipeline.unet, "sba_hooks")


def test_it_acts_beside_a_peft_lora_that_is_added_and_then_swapped(pipeline):
    look = look_for(pipeline)
    attach(pipeline, Adapter((look,)))
    for targets in (["to_q"], ["to_k", "to_v"]):
        latents_of(pipeline)
        pipeline.unload_lora_weights()
        pipeline.unet.add_adapter(LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    both = latents_of(pipeline)
    detach(pipeline)
    assert_same_effect(both, literal_latents(pipeline, look), latents_of(pipeline))


def test_every_layer_and_convolution_acts_as_if_it_were_merged(pipeline):
    linears, layers = unet_linears(pipeline.unet), {}
    kinds = torch.nn.Linear | torch.nn.Conv2d
    assert len(linears) == sum(isinstance(module, kinds) for module in pipeline.unet.modules())
    for name, linear in linears.items():
        d_out, *d_in = weight_shape(linear)
        layers[name] = Layer(
            torch.randn(2, *d_in) / 30, torch.randn(d_out, 2) / 9, torch.ones(1, 2)
        )
    base = latents_of(pipeline)
    handle = attach(pipeline, Adapter((Look(layers, Gate(torch.zeros(1, 1)), "none"),)))
    unmerged = latents_of(pipeline)
    handle.detach()
    for name, (down, up, _) in layers.items():
        linears[name].weight.data += torch.tensordot(up, down, 1)
    assert_same_effect(unmerged, latents_of(pipeline), base)


def test_a_unet_with_no_middle_attention(pipeline):
    config = dict(pipeline.unet.config) | {"mid_block_type": "UNetMidBlock2D"}
    pipeline.unet = UNet2DConditionModel.from_config(config).eval()
    look, base = look_for(pipeline), latents_of(pipeline)
    expected = literal_latents(pipeline, look)
    attach(pipeline, Adapter((look,)))
    assert_same_effect(latents_of(pipeline), expected, base)


def test_misfits_and_fused_projections_are_errors(pipeline):
    with pytest.raises(SBAError, match="another model"):
        attach(pipeline, random_adapter({"middle_block.1.proj_in": (1280, 1280)}))
    attach(pipeline, Adapter((look_for(pipeline),)))
    latents_of(pipeline)
    pipeline.unet.fuse_qkv_projections()
    with pytest.raises(SBAError, match="unfuse"):
        latents_of(pipeline)

"""The adapter stays right beside the other things that people put on a model."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from tests.adapters import assert_same_effect
from tests.graph import PROMPT


def check_beside(demo, patch, tolerance=2e-3, prompt=PROMPT, **sampling):
    """With the patch before the Load node, and after it."""
    adapter, patched = demo.adapter(), patch(demo.model)
    base = demo.sample(patched, **sampling)
    with demo.literally(adapter, prompt=prompt):
        expected = demo.sample(patched, **sampling)
    for model in (demo.load(adapter, patched), patch(demo.load(adapter))):
        assert_same_effect(demo.sample(model, **sampling), expected, base, tolerance)
    assert torch.equal(demo.sample(demo.model), demo.base)


def check_rows(demo, patch, on_negative, **sampling):
    """A look that only the negative calls must act on just the rows `on_negative(count)`."""
    look = demo.look(words="owl", bases=1)
    model, _, clip = demo.comfy.LoadSBAAdapter(
        model=patch(demo.model), clip=demo.clip, adapter_name=demo.adapter(look).name
    )
    base = demo.draw(patch(demo.model), clip, PROMPT, "owl", **sampling)
    with demo.literally(look, strength=on_negative):
        expected = demo.draw(patch(demo.model), clip, PROMPT, "owl", **sampling)
    assert_same_effect(demo.draw(model, clip, PROMPT, "owl", **sampling), expected, base)


def test_a_lora_that_also_patches_the_time_mlp(demo, comfy):
    name = demo.lora(demo.sizes | {"time_embed.2": (256, 256)}, alpha=8.0)
    check_beside(demo, lambda m: comfy.LoraLoaderModelOnly(model=m, lora_name=name)[0])


def test_a_bypass_lora(demo, comfy):
    lora = demo.host("utils").load_torch_file(str(comfy.base / "models/loras" / demo.lora()))
    check_beside(
        demo, lambda m: demo.host("sd").load_bypass_lora_for_models(m, None, lora, 1, 0)[0]
    )


def test_a_hook_lora(demo, comfy):
    (hooks,) = comfy.CreateHookLora(lora_name=demo.lora())
    (positive,) = comfy.ConditioningSetProperties(cond_NEW=demo.text(PROMPT), hooks=hooks)
    check_beside(demo, lambda m: m, positive=positive)


@pytest.mark.parametrize(
    "node", ["PerturbedAttentionGuidance", "SelfAttentionGuidance", "EasyCache"]
)
def test_guidance_and_caching_nodes(demo, comfy, node):
    check_beside(demo, lambda m: getattr(comfy, node)(model=m)[0], side=128, tolerance=1e-2)


def test_hypertile_repeats_each_row_in_place(demo, comfy):
    counts = set()

    def on_negative(count):
        counts.add(count)
        return [1] * (count // 2) + [0] * (count // 2)

    def tiled(model):
        return comfy.HyperTile(model=model, tile_size=32, swap_size=1, max_depth=1)[0]

    check_rows(demo, tiled, on_negative, side=128)
    assert counts == {2, 8}


def test_attention_couple_repeats_only_the_positive_rows(demo):
    """Three regions make as many rows as two tiles would, in another order."""

    def spread(t):
        return torch.cat([t[:2], *[t[2:]] * 3])

    def coupled(model):
        model = model.clone()
        model.set_model_attn2_patch(lambda q, k, v, _: (spread(q), spread(k), spread(v)))
        model.set_model_attn2_output_patch(lambda out, _: torch.cat([out[:2], out[2:4] + out[6:]]))
        return model

    check_rows(demo, coupled, lambda count: [1, 1] + [0] * (count - 2), batch=2)


def test_a_pack_that_calls_to_k_itself_with_one_row(demo):
    """As Comfy Couple does, with each region's own text."""
    block = demo.model.model.diffusion_model.middle_block[1].transformer_blocks[0]
    region = demo.text("a blue star")[0][0]

    def attend(q, k, v, _):
        k, v = block.attn2.to_k(region), block.attn2.to_v(region)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)

    def coupled(model):
        model = model.clone()
        model.set_model_attn2_replace(attend, "middle", 0)
        return model

    check_beside(demo, coupled)


def test_patches_that_give_k_and_v_other_inputs(demo):
    def patched(model):
        model = model.clone()
        model.set_model_attn1_patch(lambda q, k, v, _: (q, k.flip(1), v * 0.9))
        model.set_model_attn2_patch(
            lambda q, k, v, options: (q, k, v * (1 + options["block"][1] / 9))
        )
        return model

    check_beside(demo, patched)


def test_a_tiling_wrapper_that_changes_the_rows(demo):
    def in_tiles(apply_model, call):
        c = {k: torch.cat([v, v]) if torch.is_tensor(v) else v for k, v in call["c"].items()}
        tiles = apply_model(torch.cat(call["input"].chunk(2, 3)), call["timestep"].repeat(2), **c)
        return torch.cat(tiles.chunk(2), 3)

    def tiled(model):
        model = model.clone()
        model.set_model_unet_function_wrapper(in_tiles)
        return model

    check_beside(demo, tiled, side=128)


@pytest.mark.parametrize("weights", ["fp8", "quantised", "low VRAM"])
def test_weights_that_are_cast_for_each_call(demo, comfy, weights):
    adapter, model = demo.adapter(), demo.stored_as(weights)
    (model,) = comfy.LoraLoaderModelOnly(model=model, lora_name=demo.lora())
    adapted = demo.load(adapter, model)

    def sample(patcher):
        demo.host("model_management").unload_all_models()
        if weights == "low VRAM":
            with torch.inference_mode():
                patcher.unpatch_model(patcher.offload_device)
                patcher.patch_model(patcher.load_device, lowvram_model_memory=1)
            patcher.partially_load = lambda *_, **__: (
                0
            )  # On a CPU the host would load it all again.
        samples = demo.sample(patcher)
        assert weights != "low VRAM" or patcher.model.lowvram_patch_counter > 0
        return samples

    base = sample(model)
    with demo.literally(adapter, model):
        expected = sample(model)
    assert_same_effect(sample(adapted), expected, base)


def test_torch_compile_makes_one_graph_and_no_slider_recompiles(demo):
    from comfy_api.torch_helpers import set_torch_compile_wrapper
    from comfy_extras.nodes_torch_compile import skip_torch_compile_dict

    class Counter(CompileCounter):
        def __call__(self, graph, inputs, **_):
            return super().__call__(graph, inputs)

    counter, compiled = Counter(), demo.model.clone()
    set_torch_compile_wrapper(compiled, counter, {"guard_filter_fn": skip_torch_compile_dict})
    assert_same_effect(demo.sample(compiled) + 1, demo.base + 1, demo.base)
    graphs, adapter = counter.frame_count, demo.adapter()
    for values in ({}, {"strength": 0.5, "basis_1": 0.0}, {"gate_override": 0.7}):
        expected = demo.sample(demo.load(adapter, **values))
        assert_same_effect(demo.sample(demo.load(adapter, compiled, **values)), expected, demo.base)
    assert counter.frame_count == 2 * graphs
    torch._dynamo.reset()

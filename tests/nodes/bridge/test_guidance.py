"""The negative prompt follows the positive, so that CFG never multiplies a look."""

import pytest
import torch

from tests.adapters import assert_same_effect

ONCE = {"steps": 1, "cfg": 7.0}
LEFT, RIGHT = slice(0, 3), slice(5, 8)  # of the latent, away from the seam


@pytest.fixture(scope="module")
def adapter(demo):
    return demo.adapter(demo.look(words="owl", seed=1), demo.look(words="fox", seed=2))


@pytest.fixture
def loaded(demo, comfy, adapter):
    model, _, heard = comfy.LoadSBAAdapter(
        model=demo.model, clip=demo.clip, adapter_name=adapter.name
    )
    return model, lambda text: demo.text(text, heard)


def in_halves(comfy, left, right, hooks=(None, None)):
    regions = []
    for cond, start, hook in zip((left, right), (0, 32), hooks, strict=True):
        mask = torch.zeros(1, 64, 64)
        mask[..., start : start + 32] = 1
        regions += comfy.ConditioningSetProperties(cond_NEW=cond, mask=mask, hooks=hook)[0]
    return regions


def check_halves(both, left, right, base):
    for alone, half in ((left, LEFT), (right, RIGHT)):
        assert_same_effect(both[..., half], alone[..., half], base[..., half])


def test_the_negative_gets_the_positives_looks_and_gate(demo, adapter, loaded):
    model, text = loaded
    prompts = text("a heart, owl"), text("blurry, low quality " * 9)
    with demo.literally(adapter.looks[0], prompt="a heart, owl"):
        expected = demo.sample(demo.model, *prompts, cfg=7.0)
    base = demo.sample(demo.model, *prompts, cfg=7.0)
    assert_same_effect(demo.sample(model, *prompts, cfg=7.0), expected, base)


def test_a_look_in_the_negative_alone_pushes_the_picture_away(demo, adapter, loaded):
    """One step from noise is linear in both predictions, and at CFG 0 it is the negative's."""
    model, text = loaded
    prompts = text("a heart"), text("owl")
    with demo.literally(adapter.looks[0], prompt="a heart"):
        towards = demo.sample(demo.model, *prompts, steps=1, cfg=0.0)
    effect = towards - demo.sample(demo.model, *prompts, steps=1, cfg=0.0)
    base = demo.sample(demo.model, *prompts, **ONCE)
    assert_same_effect(demo.sample(model, *prompts, **ONCE), base - 6 * effect, base)


def test_gate_prompt_takes_the_place_of_both_prompts(demo, comfy, adapter, loaded):
    _, text = loaded
    steered = demo.load(adapter, gate_prompt=text("fox"))
    with demo.literally(adapter.looks[1], prompt="fox"):
        expected = demo.sample(demo.model, text("owl"))
    base = demo.sample(demo.model, text("owl"))
    assert_same_effect(demo.sample(steered, text("owl")), expected, base)


@pytest.mark.parametrize("paired", [False, True])
def test_each_region_is_drawn_as_its_prompt_alone_would_be(demo, comfy, loaded, paired):
    model, text = loaded
    positive = in_halves(comfy, text("owl"), text("fox"))
    negative = in_halves(comfy, text("ugly"), text("ugly")) if paired else text("ugly")
    both = demo.sample(model, positive, negative, **ONCE)
    alone = [demo.sample(model, text(word), text("ugly"), **ONCE) for word in ("owl", "fox")]
    check_halves(both, *alone, demo.sample(demo.model, positive, negative, **ONCE))


@pytest.mark.parametrize("paired", [False, True])
def test_areas_get_the_negatives_that_the_host_would_give_them(
    demo, comfy, adapter, loaded, paired
):
    """With looks too weak to see, the copies of the negative must change nothing."""

    def in_area(prompt):
        place = {"width": 64, "height": 128, "strength": 2.0}
        return comfy.ConditioningSetArea(conditioning=text(prompt), **place)[0]

    _, text = loaded
    negative = text("ugly") + (in_area("a green circle") if paired else [])
    prompts = text("a heart, owl") + in_area("a star, fox"), negative
    base = demo.sample(demo.model, *prompts, side=128, **ONCE)
    faint = demo.sample(demo.load(adapter, strength=1e-6), *prompts, side=128, **ONCE)
    torch.testing.assert_close(faint, base, atol=1e-3, rtol=0)


@pytest.mark.parametrize("place", [{"area": (8, 4, 0, 0)}, {"mask": torch.ones(1, 8, 8)}])
def test_a_copy_of_the_negative_has_the_controlnet_of_its_region(demo, comfy, loaded, place):
    model, text = loaded
    convert = demo.host("sampler_helpers").convert_cond
    (whole,), (region,), (negative,) = (convert(text(words)) for words in ("owl", "fox", "ugly"))
    if "area" in place:  # Apply ControlNet on the background's pair
        whole["control"] = negative["control"] = "pose"
    else:  # the older node, on the region's positive only
        region |= {"control": "pose", "control_apply_to_uncond": True}
    conds = {"positive": [whole, region | place], "negative": [negative]}
    applied = comfy.pack("nodes.bridge.patching").applied_on(model)
    comfy.pack("nodes.bridge.guidance").Guidance(conds, applied)
    controls = [[cond.get("control") for cond in conds[kind]] for kind in conds]
    assert controls[0] == controls[1]


def test_both_positives_of_a_dual_guider_call_looks(demo, comfy, loaded):
    model, text = loaded
    convert = demo.host("sampler_helpers").convert_cond
    prompts = {"positive": "a heart", "middle": "fox", "negative": ""}
    conds = {kind: convert(text(words)) for kind, words in prompts.items()}
    (applied,) = comfy.pack("nodes.bridge.patching").applied_on(model)
    cues = comfy.pack("nodes.bridge.guidance").Guidance(conds, [applied]).cues
    assert [cue.called[applied] for (cue,) in cues.values()] == [[False, True]] * 3


def test_prompts_that_take_turns_each_bring_their_looks(demo, comfy, loaded):
    model, text = loaded
    (early,) = comfy.ConditioningSetTimestepRange(conditioning=text("owl"), start=0.0, end=0.45)
    (late,) = comfy.ConditioningSetTimestepRange(conditioning=text("fox"), start=0.45, end=1.0)
    (latent,) = comfy.EmptyLatentImage(width=64, height=64)

    def sample(patcher, positive, latent, **part):
        shared = {"negative": text(""), "steps": 4, "cfg": 7.0, "latent_image": latent}
        return comfy.KSamplerAdvanced(model=patcher, positive=positive, **shared, **part)[0]

    half = sample(model, text("owl"), latent, end_at_step=2, return_with_leftover_noise="enable")
    expected = sample(model, text("fox"), half, start_at_step=2, add_noise="disable")
    actual, base = (sample(patcher, early + late, latent) for patcher in (model, demo.model))
    assert_same_effect(actual["samples"], expected["samples"], base["samples"])


def test_a_tiling_wrapper_keeps_each_row_with_its_prompt(demo, loaded):
    def twice(apply_model, call):
        c = {k: torch.cat([v, v]) if torch.is_tensor(v) else v for k, v in call["c"].items()}
        tiles = apply_model(call["input"].repeat(2, 1, 1, 1), call["timestep"].repeat(2), **c)
        return sum(tiles.chunk(2)) / 2

    model, text = loaded
    tiled, prompts = model.clone(), (text("owl"), text("fox"))
    tiled.set_model_unet_function_wrapper(twice)
    assert_same_effect(*(demo.sample(m, *prompts, batch=2) for m in (tiled, model, demo.model)))


def test_two_regions_carry_two_adapters_through_hooks_at_any_cfg(demo, comfy):
    adapters = demo.adapter(seed=1), demo.adapter(seed=2)
    hooks = [comfy.CreateSBAHook(adapter_name=adapter.name)[0] for adapter in adapters]
    text, common = demo.text("a star"), demo.load(demo.adapter(seed=3))
    both = demo.sample(common, in_halves(comfy, text, text, hooks), **ONCE)
    alone = [demo.sample(demo.load(adapter, common), text, **ONCE) for adapter in adapters]
    check_halves(both, *alone, demo.sample(common, text, **ONCE))


@pytest.mark.parametrize("both_sides", [False, True])
def test_a_hook_follows_its_words_and_keyframes_and_counts_once(
    demo, comfy, adapter, loaded, both_sides
):
    _, text = loaded
    (frames,) = comfy.CreateHookKeyframe(strength_mult=0.0, start_percent=0.0)
    (frames,) = comfy.CreateHookKeyframe(strength_mult=0.5, start_percent=0.4, prev_hook_kf=frames)
    (hooks,) = comfy.CreateSBAHook(adapter_name=adapter.name)
    (hooks,) = comfy.SetHookKeyframes(hooks=hooks, hook_kf=frames)
    plain = text("owl"), text("")
    hooked = [comfy.ConditioningSetProperties(cond_NEW=cond, hooks=hooks)[0] for cond in plain]
    actual = demo.sample(demo.model, hooked[0], hooked[1] if both_sides else plain[1])
    expected = demo.sample(demo.load(adapter, strength=0.5, start_percent=0.4), *plain)
    assert_same_effect(actual, expected, demo.sample(demo.model, *plain))

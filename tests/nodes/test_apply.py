"""Load SBA Adapter through the real sampler, against the formula applied by plain hooks."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from sba_core.file_format import save_adapter
from tests.adapters import assert_same_effect, random_adapter


def test_the_inputs_keep_their_names_and_order(comfy):
    node = comfy.nodes.NODE_CLASS_MAPPINGS["LoadSBAAdapter"]
    inputs = node.INPUT_TYPES()
    required = [
        "model",
        "adapter_name",
        "strength",
        "gate_override",
        "start_percent",
        "end_percent",
    ]
    sliders = [f"basis_{k}" for k in range(1, 17)]
    assert list(inputs["required"]) == required
    assert list(inputs["optional"]) == [
        *sliders,
        "always_on",
        "clip",
        "block_weights",
        "gate_prompt",
    ]
    assert (node.CATEGORY, list(node.RETURN_TYPES)) == ("SBA", ["MODEL", "SBA_ADAPTER", "CLIP"])


@pytest.mark.parametrize(
    "form",
    [{}, {"gate": "per layer", "rank": [2, 5]}, {"sets": ("attention", "feed_forward", "time")},
     {"gate": "projected", "rule": "independent", "diagonal": True, "activation": "none"}],
)  # fmt: skip
def test_a_lone_looks_sliders_steer_its_bases(demo, form):
    adapter = demo.adapter(**form)
    sliders = {"basis_1": 0.0, "basis_2": -2.5, "basis_9": 4.0}
    model = demo.load(adapter, strength=-0.8, gate_override=0.3, **sliders)
    with demo.literally(adapter, strength=-0.8, override=0.3, sliders=[0, -2.5, 1]):
        expected = demo.sample(demo.model, batch=2)
    assert_same_effect(demo.sample(model, batch=2), expected, demo.sample(demo.model, batch=2))


def test_a_silent_adapter_is_the_base_model_bit_for_bit_and_adds_no_wrapper(demo):
    muted = {f"basis_{k}": 0.0 for k in (1, 2, 3)}
    for model in (
        demo.load(demo.adapter(), strength=0),
        demo.load(demo.adapter(rule="independent"), **muted),
        demo.load(demo.adapter(), **muted),
        demo.load(demo.adapter(demo.look(), demo.look()), **muted),
    ):
        assert torch.equal(demo.sample(model), demo.base)
        assert "wrappers" not in model.model_options["transformer_options"]


def test_each_looks_slider_is_its_strength(demo):
    one, two = demo.look(seed=1), demo.look(seed=2, rank=7, activation="none")
    model = demo.load(demo.adapter(one, two), strength=0.5, basis_1=3.0, basis_2=-1.0)
    with demo.literally(one, strength=1.5), demo.literally(two, strength=-0.5):
        expected = demo.sample(demo.model)
    assert_same_effect(demo.sample(model), expected, demo.base)


@pytest.mark.parametrize("looks", [1, 3])
def test_all_sliders_at_one_value_equal_that_strength(demo, looks):
    adapter = demo.adapter(*(demo.look(seed=seed) for seed in range(looks)))
    slid = demo.load(adapter, basis_1=-0.7, basis_2=-0.7, basis_3=-0.7)
    assert torch.equal(demo.sample(slid), demo.sample(demo.load(adapter, strength=-0.7)))


def test_start_and_end_split_the_schedule_as_two_samplers_would(demo, comfy):
    first, second = demo.adapter(seed=1), demo.adapter(seed=2)
    stacked = demo.load(second, demo.load(first, end_percent=0.45), start_percent=0.45)
    shared = {"positive": demo.text("a star"), "negative": demo.text(""), "steps": 4, "cfg": 2.0}
    (latent,) = comfy.EmptyLatentImage(width=64, height=64)
    (whole,) = comfy.KSamplerAdvanced(model=stacked, latent_image=latent, **shared)
    (base,) = comfy.KSamplerAdvanced(model=demo.model, latent_image=latent, **shared)
    (half,) = comfy.KSamplerAdvanced(
        model=demo.load(first),
        latent_image=latent,
        end_at_step=2,
        return_with_leftover_noise="enable",
        **shared,
    )
    (rest,) = comfy.KSamplerAdvanced(
        model=demo.load(second), latent_image=half, start_at_step=2, add_noise="disable", **shared
    )
    assert_same_effect(whole["samples"], rest["samples"], base["samples"])


def test_stacks_add_up_and_sibling_branches_stay_apart(demo):
    one, two = demo.adapter(seed=1), demo.adapter(seed=2, rank=7, gate="per layer")
    weights = {k: v.clone() for k, v in demo.model.model.state_dict().items()}
    forwards = [vars(layer).get("forward") for layer in demo.linears.values()]
    first = demo.load(one)
    alone = demo.sample(first)
    stacked = demo.sample(demo.load(one, demo.load(two, first), strength=0.5))
    with demo.literally(one, strength=1.5), demo.literally(two):
        assert_same_effect(stacked, demo.sample(demo.model), demo.base)
    assert torch.equal(demo.sample(first), alone)
    assert torch.equal(demo.sample(demo.model), demo.base)
    torch.testing.assert_close(dict(demo.model.model.state_dict()), weights, rtol=0, atol=0)
    assert [vars(layer).get("forward") for layer in demo.linears.values()] == forwards


def test_block_weights_scale_their_blocks(demo, comfy):
    adapter = demo.adapter()
    (weights,) = comfy.SBABlockWeights(
        down=0.25, middle=0.5, up=2, output_blocks_1=0.25, input_blocks_3=2
    )
    scales = {"input_blocks.3": 0.5, "input_blocks": 0.25, "middle_block": 0.5}
    scales |= {"output_blocks.1": 0.5, "output_blocks": 2}
    layers = {
        name: layer._replace(
            up=layer.up * next(s for key, s in scales.items() if name.startswith(key))
        )
        for name, layer in adapter.looks[0].layers.items()
    }
    with demo.literally(replace(adapter.looks[0], layers=layers)):
        expected = demo.sample(demo.model)
    assert_same_effect(demo.sample(demo.load(adapter, block_weights=weights)), expected, demo.base)


def test_an_overwritten_file_is_used_by_the_next_run(demo, comfy):
    old = demo.adapter(seed=1)
    node = comfy.nodes.NODE_CLASS_MAPPINGS["LoadSBAAdapter"]
    fingerprint, held = node.fingerprint_inputs(adapter_name=old.name), demo.load(old)
    new = demo.adapter(seed=2)
    save_adapter(new, comfy.base / "models" / "sba" / old.name)
    assert node.fingerprint_inputs(adapter_name=old.name) != fingerprint
    assert torch.equal(demo.sample(demo.load(old.name)), demo.sample(demo.load(new)))
    assert not torch.equal(demo.sample(held), demo.sample(demo.load(new)))


@pytest.mark.parametrize(
    ("sizes", "options", "cause"),
    [
        (
            {"middle_block.1.transformer_blocks.9.attn1.to_q": (128, 128)},
            {},
            "no layer middle_block",
        ),
        ({"middle_block.1.proj_in": (1280, 1280)}, {}, "sizes of middle_block.1.proj_in"),
        ({"middle_block.1.proj_in": (128, 128)}, {"z_width": 2560}, "gate reads 2560"),
        ({"middle_block.1.proj_in": (128, 128)}, {"family": "causal_lm"}, "family"),
    ],
)
def test_an_adapter_for_another_model_stops_at_the_node(demo, comfy, sizes, options, cause):
    save_adapter(random_adapter(sizes, **options), comfy.base / "models/sba/other.safetensors")
    with pytest.raises(ValueError, match=f"other.safetensors.*{cause}"):
        demo.load("other.safetensors", strength=0)


def test_edm_sampling_is_refused_before_and_after_the_node(demo, comfy):
    adapter = demo.adapter()
    with pytest.raises(ValueError, match="EDM"):
        demo.load(adapter, comfy.ModelSamplingContinuousEDM(model=demo.model)[0])
    with pytest.raises(ValueError, match="EDM"):
        demo.sample(comfy.ModelSamplingContinuousEDM(model=demo.load(adapter))[0])


def test_names_lead_nowhere_outside_the_model_folder(demo, comfy):
    outside = comfy.base / "models" / "outside.safetensors"
    save_adapter(demo.adapter(), outside)
    for name in ("../outside.safetensors", str(outside)):
        with pytest.raises(ValueError, match="is not in models/sba"):
            demo.load(name)


def test_saving_a_checkpoint_is_refused_and_spares_the_sibling(demo, tmp_path):
    save = demo.host("sd").save_checkpoint
    with torch.inference_mode():
        with pytest.raises(ValueError, match="can't be merged"):
            save(str(tmp_path / "adapted.safetensors"), demo.load(demo.adapter()))
        save(str(tmp_path / "base.safetensors"), demo.model)
    assert [file.name for file in tmp_path.iterdir()] == ["base.safetensors"]


def test_merging_an_adapted_model_is_refused_and_spares_the_sibling(demo, comfy):
    adapted = demo.load(demo.adapter())
    for second in (adapted, comfy.LoraLoaderModelOnly(model=adapted, lora_name=demo.lora())[0]):
        with pytest.raises(ValueError, match="can't be merged"):
            comfy.ModelMergeSimple(model1=demo.model, model2=second, ratio=0.5)
    (merged,) = comfy.ModelMergeSimple(model1=adapted, model2=demo.model, ratio=0.5)
    assert_same_effect(demo.sample(merged), demo.sample(adapted), demo.base)


def test_nothing_outlives_a_run_but_the_file_and_nothing_outlives_the_model(demo, comfy):
    def alive(kind):
        return sum(type(thing).__name__ == kind for thing in gc.get_objects())

    name, model = demo.adapter().name, comfy.LoadSBADemoModel()[0]
    gc.collect()
    stacks = alive("Stack")
    (hooks,) = comfy.CreateSBAHook(adapter_name=demo.adapter().name)
    (positive,) = comfy.ConditioningSetProperties(cond_NEW=demo.text("a star"), hooks=hooks)
    adapted, adapter, _ = comfy.LoadSBAAdapter(model=model, adapter_name=name)
    demo.sample(adapted, positive)
    assert alive("Stack") == stacks

    file = weakref.ref(adapter)
    del adapted, adapter
    demo.host("model_management").unload_all_models()
    gc.collect()
    assert file() is not None  # so that a slider reads nothing
    del model
    gc.collect()
    assert file() is None


def test_cancel_in_the_middle_of_a_call_leaves_the_model_as_it_was(demo):
    management = demo.host("model_management")
    model = demo.load(demo.adapter())

    def cancel(h, _):
        management.interrupt_current_processing()
        return h

    model.set_model_input_block_patch(cancel)
    with pytest.raises(management.InterruptProcessingException):
        demo.sample(model)
    assert torch.equal(demo.sample(demo.model), demo.base)


@pytest.mark.gpu
def test_vram_is_given_back_after_a_run_and_stays_within_its_bound(demo):
    adapter = demo.adapter(rank=64)
    model = demo.load(adapter)
    peaks = []
    for sampled in (demo.model, model):
        torch.cuda.reset_peak_memory_stats()
        demo.sample(sampled)
        peaks.append((torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()))
    assert peaks[1][0] - peaks[0][0] < 2 * sum(t.nbytes for t in adapter.tensors()) + 100e6
    assert peaks[1][1] - peaks[0][1] < 1e6

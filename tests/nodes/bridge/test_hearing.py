"""Words in the prompt call looks, through SDXL's real tokenizer and text encoder classes."""

import logging

import pytest
import torch
from PIL import Image

from sba_core.adapter import Window
from tests.adapters import assert_same_effect
from tests.graph import real_clip

TAGS = ", ".join(f"detailed tag{i}" for i in range(40))
WORDS = {"ink": "ink", "pink": "pink", "style": "ink style", "miku": r"miku_\(vocaloid\), ネオン"}


@pytest.fixture(scope="module")
def clip(comfy):
    return real_clip()


@pytest.fixture(scope="module")
def looks(demo):
    return {name: demo.look(name=name, words=WORDS[name], seed=i) for i, name in enumerate(WORDS)}


@pytest.fixture(scope="module")
def adapter(demo, looks):
    return demo.adapter(*looks.values())


@pytest.fixture
def loaded(demo, comfy, clip, adapter):
    model, _, heard = comfy.LoadSBAAdapter(model=demo.model, clip=clip, adapter_name=adapter.name)
    return model, heard


def check_calls(demo, looks, model, positive, names):
    """The picture is that of these looks alone and always on, or the base's bit for bit."""
    base = demo.sample(demo.model, positive, cfg=7.0, steps=2)
    actual = demo.sample(model, positive, cfg=7.0, steps=2)
    if not names:
        assert torch.equal(actual, base)
        return
    only = demo.load(demo.adapter(*(looks[name] for name in names)), always_on="1, 2")
    assert_same_effect(actual, demo.sample(only, positive, cfg=7.0, steps=2), base)


@pytest.mark.parametrize(
    ("prompt", "names"),
    [
        ("a red heart, anime style", []),
        ("a pink heart", ["pink"]),
        ("(INK:1.3) style", ["ink", "style"]),
        (f"{TAGS}, ink", ["ink"]),
        (f"{TAGS}, inks", []),
        (r"1girl, miku \(vocaloid\)", ["miku"]),
        ("夜のネオン", ["miku"]),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_prompt_calls_just_the_looks_whose_words_it_has(demo, looks, loaded, prompt, names):
    model, heard = loaded
    check_calls(demo, looks, model, demo.text(prompt, heard), names)


def test_words_are_heard_through_concat_and_through_another_packs_own_dict(
    demo, comfy, looks, loaded
):
    model, heard = loaded
    (skipping,) = comfy.CLIPSetLastLayer(clip=heard, stop_at_clip_layer=-1)
    (joined,) = comfy.ConditioningConcat(
        conditioning_to=demo.text(TAGS, heard), conditioning_from=demo.text("ink", skipping)
    )
    check_calls(demo, looks, model, joined, ["ink"])
    ((context, options),) = joined
    rebuilt = [[context.clone(), {"pooled_output": options["pooled_output"].clone()}]]
    check_calls(demo, looks, model, rebuilt, ["ink"])


def test_words_are_heard_where_the_host_gives_a_clone_another_encoder(demo, looks, loaded):
    """As Set CLIP Hooks does under dynamic VRAM: the patcher's model doesn't encode."""
    model, heard = loaded
    clone = heard.clone()
    clone.patcher = real_clip().patcher
    check_calls(demo, looks, model, demo.text("a heart, pink", clone), ["pink"])


def test_gate_prompt_calls_looks_from_a_text_encoder_before_the_node(server):
    """The node's own CLIP can't encode that prompt, so its words come from the graph."""

    def picture(**inputs):
        load = {"model": ["1", 0], "adapter_name": "demo_looks.safetensors", "strength": 1}
        load |= {"gate_override": 0, "start_percent": 0, "end_percent": 1, "gate_prompt": ["2", 0]}
        sampling = {"model": ["3", 0], "positive": ["4", 0], "negative": ["4", 0], "seed": 0}
        sampling |= {"latent_image": ["5", 0], "steps": 1, "cfg": 1, "denoise": 1}
        nodes = {
            "1": ("LoadSBADemoModel", {}),
            "2": ("CLIPTextEncode", {"clip": ["1", 1], "text": "fox"}),
            "3": ("LoadSBAAdapter", load | inputs),
            "4": ("CLIPTextEncode", {"clip": ["1", 1], "text": "a star"}),
            "5": ("EmptyLatentImage", {"width": 64, "height": 64, "batch_size": 1}),
            "6": ("KSampler", sampling | {"sampler_name": "euler", "scheduler": "normal"}),
            "7": ("VAEDecode", {"samples": ["6", 0], "vae": ["1", 2]}),
            "8": ("PreviewImage", {"images": ["7", 0]}),
        }
        prompt = {n: {"class_type": kind, "inputs": given} for n, (kind, given) in nodes.items()}
        return Image.open(server.pictures(server.run(prompt))[0]).tobytes()

    assert picture() == picture(always_on="2") != picture(basis_2=0)


def test_each_encoder_may_have_its_own_text(demo, comfy, looks, loaded):
    model, heard = loaded
    (positive,) = comfy.CLIPTextEncodeSDXL(clip=heard, text_g=f"{TAGS}, pink", text_l="ink")
    check_calls(demo, looks, model, positive, ["ink", "pink"])


def test_clip_may_pass_through_any_of_the_packs_nodes(demo, comfy, looks, adapter, loaded):
    _, heard = loaded
    check_calls(demo, looks, demo.load(adapter), demo.text("ink", heard), ["ink"])


def test_unknown_words_stop_the_run_and_name_both_remedies(demo, comfy, clip, adapter, loaded):
    model, heard = loaded
    (averaged,) = comfy.ConditioningAverage(
        conditioning_to=demo.text("ink", heard),
        conditioning_from=demo.text("pink", heard),
        conditioning_to_strength=0.5,
    )
    # The second went round, and is unknown though another node has heard the same prompt.
    for patcher, positive in ((model, averaged), (demo.load(adapter), demo.text("ink", clip))):
        with pytest.raises(ValueError, match=f"{adapter.name}.*Wire CLIP.*always_on"):
            demo.sample(patcher, positive)


def test_with_unknown_words_a_lone_look_acts(demo, clip, looks):
    lone = demo.load(demo.adapter(looks["ink"]))
    check_calls(demo, looks, lone, demo.text("a heart", clip), ["ink"])


def test_the_log_says_which_looks_were_called_and_why_not(demo, comfy, clip, adapter, caplog):
    model, _, heard = comfy.LoadSBAAdapter(
        model=demo.model, clip=clip, adapter_name=adapter.name, basis_4=0.0
    )
    with caplog.at_level(logging.INFO, "sba"):
        demo.draw(model, heard, "ink", "pink", steps=1)
    assert [line.partition(", ")[2] for line in caplog.messages if line.startswith("SBA")] == [
        'ink. On: the prompt has "ink".',
        'pink. Pushed away: only the negative prompt has "pink".',
        'style. Off: the prompt doesn\'t have "ink style".',
        "miku. Off: its slider is at 0.",
    ]


def test_gate_override_brings_in_a_look_that_is_not_called(demo, comfy):
    adapter = demo.adapter(demo.look(words="ink", bases=1))
    model, _, heard = comfy.LoadSBAAdapter(
        model=demo.model, clip=demo.clip, adapter_name=adapter.name, gate_override=0.25
    )
    with demo.literally(adapter, strength=0.25):
        expected = demo.sample(demo.model)
    assert_same_effect(demo.draw(model, heard, demo.prompt), expected, demo.base)


def test_gate_override_leaves_each_of_several_looks_its_own_gate(demo, adapter):
    forced, on = demo.load(adapter, gate_override=1.0), demo.load(adapter, always_on="1, 2, 3, 4")
    assert torch.equal(demo.sample(forced), demo.sample(on))


def test_a_looks_own_window_is_its_part_of_the_schedule(demo):
    """Of the five steps, only the third is inside."""
    windowed = demo.load(demo.adapter(demo.look(window=Window(0.38, 0.42, 0.2))))
    by_the_node = demo.load(demo.adapter(), start_percent=0.3, end_percent=0.5)
    assert_same_effect(*(demo.sample(m, steps=5) for m in (windowed, by_the_node, demo.model)))

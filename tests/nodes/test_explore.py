"""The nodes that show what an adapter does."""

import pytest
import torch


def sheet_cells(demo, model, adapter, clip, prompt):
    """The first four pictures."""
    (latent,) = demo.comfy.EmptyLatentImage(width=64, height=64)
    prompts = {"positive": demo.text(prompt, clip), "negative": demo.text("", clip)}
    (sheet,) = demo.comfy.SBABasisSheet(
        model=model, adapter=adapter, latent=latent, vae=demo.vae, steps=3, cfg=2.0, **prompts
    )
    return [sheet[0, 7:71, 7 + 71 * i : 71 + 71 * i] for i in range(4)]


@pytest.mark.parametrize("sliders", ["bases", "looks"])
def test_the_sheet_holds_base_adapted_and_each_slider_alone(demo, comfy, sliders):
    looks = [demo.look(words="ink"), demo.look(words="oil", seed=1)]
    name = (demo.adapter(*looks) if sliders == "looks" else demo.adapter(bases=2)).name
    model, adapter, clip = comfy.LoadSBAAdapter(
        model=demo.model, clip=demo.clip, adapter_name=name, basis_1=2
    )
    solo = {"always_on": "1, 2"} if sliders == "looks" else {"gate_override": 1.0}
    alone = demo.load(name, basis_2=0, **solo), demo.load(name, basis_1=0, **solo)
    cells = sheet_cells(demo, model, adapter, clip, "a star, ink")
    for cell, patcher in zip(cells, (demo.model, model, *alone), strict=True):
        expected = demo.vae.decode(demo.draw(patcher, clip, "a star, ink"))[0]
        torch.testing.assert_close(cell, expected, atol=0.003, rtol=0)


def test_after_a_load_at_strength_0_the_sheets_adapted_is_its_base(demo, comfy):
    name = demo.adapter(bases=2).name
    model, adapter, _ = comfy.LoadSBAAdapter(model=demo.model, adapter_name=name, strength=0)
    base, adapted, alone, _ = sheet_cells(demo, model, adapter, demo.clip, "a star")
    assert torch.equal(adapted, base) and not torch.equal(alone, base)


def inspect(demo, name):
    _, adapter, _ = demo.comfy.LoadSBAAdapter(model=demo.model, adapter_name=name)
    return demo.comfy.InspectSBAGates(
        model=demo.model, clip=demo.clip, adapter=adapter, prompt="ink", other_prompt="neon"
    )


def test_inspect_plots_a_lone_looks_gate_and_says_when_it_is_static(demo):
    plots, verdict = inspect(demo, "demo_styles.safetensors")
    assert len(plots) == 4 and not torch.equal(plots[0], plots[1])
    assert "static" not in verdict
    assert "static" in inspect(demo, demo.adapter(gate="constant").name)[1]
    assert len(inspect(demo, demo.adapter(gate="per layer", bases=16).name)[0]) == 4


def test_inspect_says_which_looks_each_prompt_calls(demo):
    looks = demo.look(name="pen", words="ink"), demo.look(name="glow", words="neon", bases=1)
    plots, verdict = inspect(demo, demo.adapter(*looks).name)
    assert len(plots) == 3
    assert 'Prompt, pen. On: the prompt has "ink".' in verdict
    assert "Other prompt, pen. Off" in verdict

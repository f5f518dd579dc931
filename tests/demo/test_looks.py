"""The shipped looks, through the real sampler at a CFG that users bring."""

import pytest
import torch

from sba_core.demo.scenes import COLOURS

PROMPT = "a blue star in the sea"


@pytest.fixture(scope="module")
def draw(demo, comfy):
    def draw(words, **values):
        model, _, clip = comfy.LoadSBAAdapter(
            model=demo.model, clip=demo.clip, adapter_name="demo_looks.safetensors", **values
        )
        settings = {"side": 192, "steps": 8, "cfg": 5.0, "sampler_name": "euler_ancestral"}
        return demo.vae.decode(demo.draw(model, clip, f"{PROMPT}, {words}", seed=3, **settings))[0]

    return draw


def dusk(picture):
    """How much redder than green the top of the sky is."""
    red, green, _ = picture[:20].mean((0, 1))
    return float(red - green)


def outline(picture):
    """The share of the picture that is nearly black."""
    return float((picture.amax(-1) < 0.35).float().mean())


def test_two_looks_show_together_and_leave_the_subject_as_it_was(draw):
    base, both = draw("pink"), draw("ink, sunset")
    assert torch.equal(base, draw("pink", strength=0))
    assert dusk(base) < 0 < 0.1 < dusk(both)
    assert outline(base) < 0.005 < 0.03 < outline(both) < 0.25
    assert (both[96, 96] - torch.tensor(COLOURS["blue"]) / 255).abs().max() < 0.3


def test_a_slider_goes_from_the_opposite_through_off_to_strong(draw):
    dusks = [dusk(draw("sunset", basis_3=value)) for value in (0.0, 0.4, 1.0)]
    assert dusks[0] + 0.03 < dusks[1] < dusks[2] - 0.03
    sky = [draw("sunset", basis_3=value)[:20].mean() for value in (-0.3, 0.0, 1.0)]
    assert sky[0] > sky[1] > sky[2]

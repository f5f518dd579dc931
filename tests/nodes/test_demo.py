"""The demo model, and what every node must have."""

from itertools import product

import torch

from sba_core.data.pictures import to_pixels
from sba_core.demo.scenes import COLOURS, PLACES, SHAPES, Scene, draw
from scripts.environment import ROOT


def nearest(options, pixel):
    return min(options, key=lambda name: (torch.tensor(options[name]) - pixel).norm())


def test_the_demo_model_follows_its_prompts(demo):
    """The colour at the centre, the ground in a corner, and the outline that fits best."""
    for i, (shape, colour) in enumerate(zip([*SHAPES, "heart"], COLOURS, strict=True)):
        place = list(PLACES)[i % len(PLACES)]
        prompt = demo.text(f"a {colour} {shape} in the {place}")
        picture = (
            demo.vae.decode(demo.sample(demo.model, prompt, side=192, steps=10, seed=i))[0] * 255
        )

        assert nearest(COLOURS, picture[96, 96]) == colour
        assert (
            nearest({name: ground for name, (_, ground) in PLACES.items()}, picture[186, 6])
            == place
        )
        mask, misfits = (picture - picture[96, 96]).norm(dim=-1) < 50, {}
        for name, x, y in product(SHAPES, (0.43, 0.46, 0.5, 0.54, 0.57), (0.46, 0.5, 0.54)):
            scene = Scene(name, "", "", (x, y), 0.3, (1, 1), (255,) * 3, *[(0,) * 3] * 3)
            misfits[name, x, y] = (to_pixels(draw(scene))[0, 0] - mask.float()).abs().sum()
        assert min(misfits, key=misfits.get)[0] == shape


def test_the_demo_vae_works_with_the_stock_nodes(demo, comfy):
    image = to_pixels(
        draw(Scene("star", "", "", (0.5, 0.5), 0.3, (0.7, 0.7), *COLOURS.values()))
    ).movedim(1, -1)
    (latent,) = comfy.VAEEncodeTiled(vae=demo.vae, pixels=image)
    for decode in (comfy.VAEDecode, comfy.VAEDecodeTiled):
        assert (decode(vae=demo.vae, samples=latent)[0] - image).abs().mean() < 0.03


def test_every_node_has_a_help_page_and_every_input_a_tooltip(comfy):
    ours = [
        n
        for n in comfy.nodes.NODE_CLASS_MAPPINGS.values()
        if getattr(n, "CATEGORY", "").startswith("SBA")
    ]
    pages = ROOT / "web" / "docs"
    assert {page.stem for page in pages.iterdir()} == {node.GET_SCHEMA().node_id for node in ours}
    assert all(socket.tooltip for node in ours for socket in node.GET_SCHEMA().inputs)

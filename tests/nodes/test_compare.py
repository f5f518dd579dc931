"""Compare SBA Saves, in the real ComfyUI."""

import numpy as np
import pytest

from sba_core.adapter import Adapter
from sba_core.data.pictures import to_picture
from sba_core.file_format import save_adapter
from sba_core.training.saves import save_path
from tests.graph import real_clip
from tests.grids import cells_of


def as_picture(image):
    return to_picture(image[0].movedim(-1, 0))


def compare(demo, adapter, clip, model=None, **values):
    (latent,) = demo.comfy.EmptyLatentImage(width=64, height=64)
    sockets = {"model": model or demo.model, "clip": clip, "vae": demo.vae, "latent": latent}
    values = {"adapter_name": adapter.name, "steps": 2, "cfg": 7.0} | values
    return as_picture(demo.comfy.CompareSBASaves(**sockets, **values)[0])


def test_each_picture_is_what_load_and_ksampler_give(demo, comfy):
    looks = demo.look(name="zorb", words="zorb"), demo.look(name="ink", words="ink")
    adapter, clip = demo.adapter(*looks), real_clip()
    folder = comfy.base / "models" / "sba"
    save = save_path(folder / adapter.name, 1, 5)
    save_adapter(Adapter((demo.look(words="zorb", rank=3),)), save)
    prompts = ["a (zorb:1.2), pink", "a pink heart"]
    page = compare(
        demo, adapter, clip, prompts="\n\n".join(prompts), negative="a star", strengths="0.7"
    )
    assert '"a pink heart" calls no look' in comfy.ui["sba_text"][1]

    columns = [(adapter.name, 0), (str(save.relative_to(folder)), 0.7), (adapter.name, 0.7)]
    rows = cells_of(page)
    assert len({cell.tobytes() for cell in rows[0]}) == 3
    for prompt, row in zip(prompts, rows, strict=True):
        for (name, strength), cell in zip(columns, row, strict=True):
            model, _, heard = comfy.LoadSBAAdapter(
                model=demo.model, clip=clip, adapter_name=name, strength=strength
            )
            latent = demo.draw(model, heard, prompt, "a star", steps=2, cfg=7.0)
            assert np.array_equal(cell, as_picture(demo.vae.decode(latent)))


def test_the_adapter_is_first_taken_off_a_model_that_has_it(demo):
    adapter = demo.adapter()
    plain = compare(demo, adapter, demo.clip, prompts="a heart")
    assert compare(demo, adapter, demo.clip, demo.load(adapter), prompts="a heart") == plain


def test_a_new_save_makes_the_node_run_again(demo, comfy):
    adapter = demo.adapter()
    compare(demo, adapter, demo.clip, prompts="a heart")
    node = comfy.nodes.NODE_CLASS_MAPPINGS["CompareSBASaves"]
    before = node.fingerprint_inputs(adapter_name=adapter.name)
    assert node.fingerprint_inputs(adapter_name=adapter.name) == before
    save_adapter(adapter, save_path(comfy.base / "models" / "sba" / adapter.name, 1, 5))
    assert node.fingerprint_inputs(adapter_name=adapter.name) != before


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"strengths": "strong"}, "takes numbers"),
        ({"cfg": float("nan")}, "cfg is nan"),
        ({"adapter_name": "../loras/a.safetensors"}, "not in models/sba"),
    ],
)
def test_bad_values_are_refused(demo, values, message):
    with pytest.raises(ValueError, match=message):
        compare(demo, demo.adapter(), demo.clip, prompts="a heart", **values)

import math

import pytest
import torch

from sba_core.file_format import load_adapter
from tests.adapters import assert_same_effect
from tests.release import RELEASE


def saved(comfy, adapter, name, **values):
    comfy.SaveSBAAdapter(adapter=adapter, name=name, **values)
    return load_adapter(comfy.base / "models" / "sba" / f"{name}.safetensors")


def test_edited_words_call_their_looks(demo, comfy):
    looks = demo.look(words="ink"), demo.look(words="oil", seed=1), demo.look(words="wax", seed=2)
    copy = saved(comfy, demo.adapter(*looks), "words", trigger_words="zorb, blip\n\n-")
    assert [look.words for look in copy.looks] == ["zorb, blip", "oil", ""]
    model, _, clip = comfy.LoadSBAAdapter(
        model=demo.model, clip=demo.clip, adapter_name="words.safetensors", basis_3=0.0
    )
    assert torch.equal(demo.draw(model, clip, "ink"), demo.draw(demo.model, clip, "ink"))
    alone = demo.load(demo.adapter())
    assert_same_effect(*(demo.draw(m, clip, "blip") for m in (model, alone, demo.model)))


@pytest.mark.parametrize("typed", ["a, , c", "a\n\nc\n", "a,,c,"])
def test_names_may_be_on_lines_or_between_commas(demo, comfy, typed):
    for adapter, kept in ((demo.adapter(), "basis 2"), (demo.adapter(*[demo.look()] * 3), "look")):
        copy = saved(comfy, adapter, "named", basis_names=typed, overwrite=True)
        assert copy.slider_names == ("a", kept, "c")
    with pytest.raises(ValueError, match="3 sliders, but 4 names"):
        saved(comfy, adapter, "named", basis_names="a, b, c, d")


def test_a_copy_of_an_older_file_leaves_its_captions_behind(comfy):
    old = load_adapter(RELEASE / "adapters" / "trained.safetensors")
    caption = (RELEASE / "data" / "ink" / "000.txt").read_text()
    assert caption in str(old.metadata)
    copy = saved(comfy, old, "shared")
    assert caption.encode() not in (comfy.base / "models/sba/shared.safetensors").read_bytes()
    torch.testing.assert_close(copy.tensors(), old.tensors(), rtol=0, atol=0)


def test_a_taken_name_stops_no_run_and_loses_no_file(demo, comfy):
    first, other = demo.adapter(seed=1), demo.adapter(seed=2)
    for adapter, says in ((first, "Saved"), (first, "Saved"), (other, "Not saved")):
        copy = saved(comfy, adapter, "taken")
        assert comfy.ui["sba_text"][0].startswith(says)
        assert torch.equal(copy.tensors()[-1], first.tensors()[-1])
    copy = saved(comfy, other, "taken", overwrite=True)
    assert torch.equal(copy.tensors()[-1], other.tensors()[-1])


def test_a_missing_file_is_never_taken_from_the_hosts_cache(demo, comfy):
    node = comfy.nodes.NODE_CLASS_MAPPINGS["SaveSBAAdapter"]
    assert math.isnan(node.fingerprint_inputs(name="gone"))
    saved(comfy, demo.adapter(), "gone")
    assert node.fingerprint_inputs(name="gone") == node.fingerprint_inputs(name="gone")


@pytest.mark.parametrize("name", ["../up", "/etc/x", "a/../../b", "C:\\x", "", "nul"])
def test_save_stays_in_its_folder(demo, comfy, name):
    with pytest.raises(ValueError, match="not a plain name"):
        comfy.SaveSBAAdapter(adapter=demo.adapter(), name=name)

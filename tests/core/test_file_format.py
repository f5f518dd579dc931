import json
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from sba_core import file_format
from sba_core.adapter import Adapter, Gate, HostPart, Layer, Look, Window
from sba_core.editing import with_words
from sba_core.errors import SBAError
from sba_core.file_format import is_saved_as, load_adapter, load_outline, save_adapter
from sba_core.report.description import describe
from sba_core.storage import read_tensors
from tests.adapters import random_adapter, random_look, write_lora

SIZES = {"a.attn1.to_q": (6, 8), "b.proj_in": (5, 5)}
METADATA = {
    "sba.version": "1",
    "sba.family": "sdxl",
    "sba.activation": "silu",
    "sba.gate": "softmax",
}


def write(path, tensors=None, **metadata):
    """A version 1 file, spelt out as the format's page has it. None removes an entry."""
    whole = {
        "x.sba_down": torch.ones(2, 6).half(),
        "x.sba_up": torch.ones(8, 2).bfloat16(),
        "x.sba_bases": torch.ones(3, 2, 2),
        "gate.weight": torch.ones(3, 4),
        "gate.bias": torch.ones(3),
    } | (tensors or {})
    metadata = METADATA | {f"sba.{key}": value for key, value in metadata.items()}
    save_file(*[{k: v for k, v in whole.items() if v is not None}, path],
              {k: v for k, v in metadata.items() if v is not None})  # fmt: skip
    return path


forms = st.fixed_dictionaries({
    "gate": st.sampled_from(["shared", "projected", "per layer", "constant"]),
    "rule": st.sampled_from(["softmax", "independent"]),
    "diagonal": st.booleans(),
    "name": st.text(max_size=20),
    "words": st.text(max_size=20),
    "window": st.sampled_from([Window(), Window(0.2, 0.7, 0.1)]),
    "basis_names": st.lists(st.text(max_size=20), min_size=1, max_size=16).map(tuple),
    "metadata": st.dictionaries(st.text(max_size=5), st.text(max_size=5), max_size=2),
})  # fmt: skip


def facts(look):
    return {key: value for key, value in vars(look).items() if key not in ("layers", "gate")}


@given(st.lists(forms, min_size=1, max_size=3))
def test_every_form_comes_back_whole(tmp_path, forms):
    looks = [random_look(SIZES, 9, rank=[1, 3], bases=len(f["basis_names"]), **f) for f in forms]
    adapter, path = Adapter(tuple(looks), metadata={"unknown": "kept"}), tmp_path / "a.safetensors"
    save_adapter(adapter, path)
    loaded = load_adapter(path)
    torch.testing.assert_close(loaded.tensors(), adapter.tensors(), rtol=0, atol=0)
    assert [facts(look) for look in loaded.looks] == [facts(look) for look in looks]
    assert [look.gate.rule for look in loaded.looks] == [form["rule"] for form in forms]
    assert loaded.metadata["unknown"] == "kept"
    assert describe(load_outline(path)) == describe(loaded)
    assert is_saved_as(adapter, path) and is_saved_as(loaded, path)


def test_words_that_were_taken_away_are_no_longer_advertised(tmp_path):
    path = tmp_path / "a.safetensors"
    save_adapter(Adapter((random_look(SIZES, 9, words="owl"),)), path)
    assert read_tensors(path)[1]["modelspec.trigger_phrase"] == "owl"
    save_adapter(with_words(load_adapter(path), "-"), path)
    assert "modelspec.trigger_phrase" not in read_tensors(path)[1]


def test_convolutions_and_host_parts_come_back_under_no_name_that_a_lora_loader_knows(tmp_path):
    tensors = {"lora_te1_x.lora_up.weight": torch.ones(2, 2).to(torch.float8_e4m3fn)}
    tensors["lora_te1_x.alpha"] = torch.tensor(4)
    convolution = Layer(torch.randn(2, 4, 3, 3), torch.randn(5, 2), torch.ones(1, 2))
    gate = Gate(torch.zeros(1, 1))
    looks = Look({"c": convolution}, gate), Look({}, gate, host_part=HostPart(tensors, 0.5, -1))
    save_adapter(Adapter(looks), tmp_path / "a.safetensors")
    first, second = load_adapter(tmp_path / "a.safetensors").looks
    torch.testing.assert_close(first.layers["c"], convolution)
    torch.testing.assert_close(second.host_part.tensors, tensors)
    assert (second.host_part.model_strength, second.host_part.clip_strength) == (0.5, -1)
    assert not any("lora" in key for key in load_file(tmp_path / "a.safetensors"))


def test_a_version_1_file_is_one_look_with_no_words(tmp_path):
    path = write(tmp_path / "old.safetensors", basis_names='["a", "b", "c"]', training="{}")
    (look,) = load_adapter(path).looks
    assert (look.name, look.words, look.basis_names) == ("old", "", ("a", "b", "c"))
    assert look.metadata == {"sba.training": "{}"}


values = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3)
)
record_keys = ["name", "words", "window", "gate", "basis_names", "metadata", "host_names"]


@given(st.dictionaries(st.sampled_from(record_keys), values, min_size=1))
def test_a_strangers_list_of_looks_loads_or_is_refused_by_name(tmp_path, changes):
    path = tmp_path / "odd.safetensors"
    save_adapter(random_adapter(SIZES), path)
    tensors, metadata = read_tensors(path)
    (record,) = json.loads(metadata["sba.looks"])
    save_file(tensors, path, metadata | {"sba.looks": json.dumps([record | changes])})
    try:
        json.dumps(describe(load_adapter(path)), allow_nan=False)
    except SBAError as error:
        assert "odd.safetensors: in look 1" in str(error)


def test_a_wrong_file_is_refused_before_any_tensor_is_read(tmp_path, monkeypatch):
    save_file({"model.weight": torch.ones(9)}, tmp_path / "checkpoint.safetensors")
    monkeypatch.delattr(file_format, "read_tensors")
    with pytest.raises(SBAError, match="not an SBA adapter"):
        load_adapter(tmp_path / "checkpoint.safetensors")


@pytest.mark.parametrize(
    ("tensors", "metadata", "cause"),
    [
        ({"x.sba_up": None}, {}, "x.sba_up is missing"),
        ({"gate.bias": None}, {}, "gate.bias is missing"),
        ({"extra": torch.ones(1)}, {}, "unknown tensor extra"),
        ({"x.sba_gate_bias": torch.ones(3)}, {}, "unknown tensor x.sba_gate_bias"),
        ({"x.sba_up": torch.ones(8, 3)}, {}, r"x.sba_up has shape \[8, 3\]"),
        ({"x.sba_bases": torch.ones(4, 2, 2)}, {}, "x.sba_bases has shape"),
        ({"x.sba_down": torch.ones(0, 6)}, {}, "x.sba_down has shape"),
        ({"x.sba_down": torch.ones(1025, 6)}, {}, "limit is 1024"),
        ({"x.sba_down": torch.ones(2, 6).int()}, {}, "not fp32"),
        ({"x.sba_down": torch.full((2, 6), torch.nan)}, {}, "not finite"),
        ({"gate.bias": torch.tensor([0, -torch.inf, 0])}, {}, "not finite"),
        ({"gate.bias": torch.ones(17)}, {}, "limit is 16"),
        ({"gate_input.center": torch.ones(4)}, {}, "gate_input.weight is missing"),
        ({}, {"version": "3"}, "newer version"),
        ({}, {"version": "2"}, "must list 1 to 16 looks"),
        ({"\x1b[2J": torch.ones(1)}, {}, r"unknown tensor \?\[2J"),
        ({}, {"version": None}, "not an SBA adapter"),
        ({}, {"family": "flux"}, "flux"),
        ({}, {"activation": "relu"}, "relu"),
        ({}, {"basis_names": '["one"]'}, "3 labels"),
        ({}, {"basis_names": "[1, 2, 3]"}, "texts"),
        ({}, {"basis_names": "[" * 100_000}, "3 labels"),
    ],
)
def test_a_faulty_file_is_refused_with_its_name_and_the_cause(tmp_path, tensors, metadata, cause):
    assert load_adapter(write(tmp_path / "good.safetensors")).looks[0].num_bases == 3
    with pytest.raises(SBAError, match=f"bad.safetensors.*{cause}"):
        load_adapter(write(tmp_path / "bad.safetensors", tensors, **metadata))


@given(st.data())
def test_a_broken_download_says_to_fetch_it_again(tmp_path, data):
    path = write(tmp_path / "cut.safetensors")
    whole = path.read_bytes()
    others = [b"", b"<!DOCTYPE html><title>Log in</title>", b"version https://git-lfs.github.com"]
    cut = st.integers(0, len(whole) - 1).map(lambda length: whole[:length])
    path.write_bytes(data.draw(st.sampled_from(others) | cut))
    with pytest.raises(SBAError, match=r"cut.safetensors.*fetch it again"):
        load_adapter(path)


def test_a_lora_is_sent_to_its_node(tmp_path):
    write_lora(tmp_path / "ink.safetensors", SIZES)
    with pytest.raises(SBAError, match=r"ink.safetensors.*a LoRA.*Load LoRA"):
        load_adapter(tmp_path / "ink.safetensors")


def test_a_full_disk_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch):
    path = write(tmp_path / "a.safetensors")
    before = path.read_bytes()

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SBAError, match=r"a.safetensors.*No space"):
        save_adapter(random_adapter(SIZES), path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_a_loaded_adapter_does_not_follow_its_file(tmp_path):
    path = write(tmp_path / "a.safetensors")
    adapter = load_adapter(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert all((tensor == 1).all() for tensor in adapter.tensors())

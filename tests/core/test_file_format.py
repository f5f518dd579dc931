import json
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from sba_core.cli.main import main
from sba_core.errors import SBAError
from sba_core.file_format import load_adapter, save_adapter
from sba_core.report.description import describe
from tests.adapters import random_adapter, write_lora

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


@given(
    gate=st.sampled_from(["shared", "projected", "per layer", "constant"]),
    rule=st.sampled_from(["softmax", "independent"]),
    diagonal=st.booleans(),
    names=st.lists(st.text(max_size=20), min_size=1, max_size=16),
)
def test_every_form_comes_back_whole(tmp_path, gate, rule, diagonal, names):
    adapter = random_adapter(
        SIZES, 9, rank=[1, 3], bases=len(names), gate=gate, rule=rule, diagonal=diagonal,
        basis_names=tuple(names), metadata={"unknown": "kept"},
    )  # fmt: skip
    save_adapter(adapter, tmp_path / "a.safetensors")
    loaded = load_adapter(tmp_path / "a.safetensors")
    torch.testing.assert_close(loaded.tensors(), adapter.tensors(), rtol=0, atol=0)
    assert (loaded.labels, loaded.gate.rule) == (tuple(names), rule)
    assert loaded.metadata == {"unknown": "kept"}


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
        ({}, {"version": "2"}, "newer version"),
        ({}, {"version": None}, "not an SBA adapter"),
        ({}, {"family": "flux"}, "flux"),
        ({}, {"activation": "relu"}, "relu"),
        ({}, {"basis_names": '["one"]'}, "3 labels"),
        ({}, {"basis_names": "[1, 2, 3]"}, "texts"),
        ({}, {"basis_names": "[" * 100_000}, "3 labels"),
    ],
)
def test_a_faulty_file_is_refused_with_its_name_and_the_cause(tmp_path, tensors, metadata, cause):
    assert load_adapter(write(tmp_path / "good.safetensors")).num_bases == 3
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


values = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3)
)


@given(st.dictionaries(st.sampled_from(["timesteps", "logits", "movement"]), values) | values)
def test_a_strangers_metadata_never_breaks_the_description(summary):
    metadata = dict.fromkeys(["sba.gate_summary", "sba.remainders"], json.dumps(summary))
    facts = describe(random_adapter(SIZES, metadata=metadata))
    assert json.loads(json.dumps(facts, allow_nan=False))["rank"] == "4"


def test_info_tells_what_the_file_is_without_control_characters(tmp_path, capsys):
    metadata = {"modelspec.trigger_phrase": "sks\x1b[2J", "sba.training": '{"steps": 7}'}
    adapter = random_adapter(
        SIZES, rank=[2, 5], basis_names=("ink", "oil", "wax"), metadata=metadata
    )
    save_adapter(adapter, tmp_path / "a.safetensors")
    main(["info", str(tmp_path / "a.safetensors")])
    printed = capsys.readouterr().out
    for fact in ("2 to 5", "ink, oil, wax", "attention (2 layers)", "sks?[2J", "steps=7"):
        assert fact in printed

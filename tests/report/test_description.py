import json

from hypothesis import given
from hypothesis import strategies as st

from sba_core.adapter import Adapter, Window
from sba_core.cli.main import main
from sba_core.file_format import save_adapter
from sba_core.report.description import describe
from tests.adapters import random_look

SIZES = {"a.attn1.to_q": (6, 8), "b.proj_in": (5, 5)}
values = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3)
)


def described(value):
    """With `value` wherever a description reads metadata."""
    keys = "sba.gate_summary", "sba.remainders", "ss_sd_model_name", "modelspec.trigger_phrase"
    metadata = dict.fromkeys(keys, json.dumps(value))
    adapter = Adapter((random_look(SIZES, metadata=metadata),), metadata=metadata)
    return json.dumps(describe(adapter), allow_nan=False)


@given(st.dictionaries(st.sampled_from(["timesteps", "logits", "movement"]), values) | values)
def test_a_strangers_metadata_never_breaks_the_description(value):
    assert json.loads(described(value))["looks"][0]["rank"] == "4"


def test_huge_metadata_is_not_passed_on():
    assert len(described(["x" * 100] * 100_000)) < 5000


def test_a_basis_that_the_gate_leaves_out_is_named():
    summary = {"timesteps": [999, 0], "logits": [[9, 0, 0], [0, 0, 9]]}
    assert json.loads(described(summary))["looks"][0]["unused"] == [1]


def test_info_tells_what_the_file_is_without_control_characters(tmp_path, capsys):
    training = {"sba.training": '{"steps": 7}'}
    owl = random_look(SIZES, rank=[2, 5], basis_names=("a", "b", "c"), metadata=training)
    ink = random_look(SIZES, name="ink", words="sks\x1b[2J", window=Window(0.4, 0.45))
    save_adapter(Adapter((owl, ink)), tmp_path / "a.safetensors")
    main(["info", str(tmp_path / "a.safetensors")])
    printed = capsys.readouterr().out
    for fact in ("2 to 5", "a, b, c", "attention (2 layers)", "steps=7", "any prompt"):
        assert fact in printed
    for fact in ("Look 2: ink", "sks?[2J", "40% to 45%"):
        assert fact in printed

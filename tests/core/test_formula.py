import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sba_core.adapter import fresh_layer
from sba_core.controls import Controls
from sba_core.errors import SBAError
from sba_core.formula import mix_bases, shares, update
from tests.adapters import literal_update, random_adapter

logits = st.lists(st.floats(-200, 200), min_size=4, max_size=4).map(torch.tensor)
slider = st.one_of(st.just(0.0), st.floats(0.01, 4))
sliders = st.lists(slider, min_size=4, max_size=4).filter(any).map(torch.tensor)


@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize("activation", ["silu", "none"])
def test_the_formula_is_the_designs(diagonal, activation):
    adapter = random_adapter({"a": (7, 9)}, 6, diagonal=diagonal, activation=activation)
    (down, up, bases), x, z = adapter.layers["a"], torch.randn(2, 5, 7), torch.randn(2, 6)
    mix = mix_bases(shares(adapter.gate.logits(z), "softmax"), bases[None])[0]
    expected = literal_update(adapter, "a", x, z)
    torch.testing.assert_close(update(x, down, mix, up, activation), expected)


@given(logits, sliders, st.floats(0, 1))
def test_softmax_shares_sum_to_one_and_a_zero_mutes_even_a_saturated_basis(logits, w, override):
    alpha = shares(logits, "softmax", w, override)
    assert alpha.sum() == pytest.approx(1, abs=1e-5)
    assert (alpha[w == 0] == 0).all()


@given(logits, sliders)
def test_full_override_leaves_the_sliders_alone(logits, w):
    torch.testing.assert_close(shares(logits, "softmax", w, 1), w / w.sum())
    torch.testing.assert_close(shares(logits, "independent", w, 1), w)


def test_a_fresh_layer_is_the_base_model_with_orthogonal_bases():
    layer = fresh_layer(10, 12, 5, 4, torch.Generator().manual_seed(0))
    assert not layer.up.any()
    assert torch.equal(layer.bases[0], torch.eye(5))
    torch.testing.assert_close(layer.bases.mT @ layer.bases, torch.eye(5).expand(4, 5, 5))
    assert len(layer.bases.flatten(1).unique(dim=0)) == 4


@pytest.mark.parametrize(
    "bad",
    [{"sliders": [0, 0, 0, 1]}, {"sliders": [-1]}, {"sliders": [float("nan")]},
     {"gate_override": 2}, {"strength": float("inf")}],
)  # fmt: skip
def test_bad_controls_name_the_file(bad):
    with pytest.raises(SBAError, match="ink.safetensors"):
        Controls(**bad).check(random_adapter({"a": (3, 3)}, name="ink.safetensors"))

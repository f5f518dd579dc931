import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sba_core.adapter import Window, fresh_layer
from sba_core.errors import SBAError
from sba_core.formula import gain, shares, update
from tests.adapters import literal_update, random_look

logits = st.lists(st.floats(-200, 200), min_size=4, max_size=4).map(torch.tensor)
slider = st.just(0.0) | st.floats(0.01, 4) | st.floats(-4, -0.01)
sliders = st.lists(slider, min_size=4, max_size=4).filter(any).map(torch.tensor)
shares_of_one = st.floats(0, 1)


@given(
    diagonal=st.booleans(),
    activation=st.sampled_from(["silu", "none"]),
    rule=st.sampled_from(["softmax", "independent"]),
    w=sliders,
    override=shares_of_one,
)
def test_the_formula_is_the_literal_one(diagonal, activation, rule, w, override):
    look = random_look(
        {"a": (7, 9)}, 6, bases=4, diagonal=diagonal, activation=activation, rule=rule
    )
    down, up, bases = look.layers["a"]
    x, z = torch.randn(2, 5, 7), torch.randn(2, 6)
    actual = update(x, look.gate.logits(z)[0], down, bases, up, activation, rule, w, override)
    expected = literal_update(look, "a", x, z, override=override, sliders=w.tolist())
    torch.testing.assert_close(actual, expected)


@given(logits, sliders, shares_of_one)
def test_softmax_shares_sum_to_one_and_a_zero_mutes_even_a_saturated_basis(logits, w, override):
    alpha = shares(logits, "softmax", w, override)
    assert alpha.sum() == pytest.approx(1, abs=1e-5)
    assert (alpha[w == 0] == 0).all()


@given(logits, sliders, slider.filter(bool), shares_of_one)
def test_scaling_every_slider_scales_the_gain_and_keeps_the_shares(logits, w, factor, override):
    one, scaled = (logits, "softmax", w, override), (logits, "softmax", factor * w, override)
    torch.testing.assert_close(shares(*scaled), shares(*one), atol=1e-4, rtol=0)
    torch.testing.assert_close(gain(*scaled), factor * gain(*one), atol=1e-4, rtol=1e-4)


def test_the_slider_of_the_basis_in_charge_is_the_strength():
    sure = torch.tensor([50.0, 0, 0])
    for value in (0, 0.1, -1, 2):
        assert gain(sure, "softmax", torch.tensor([value, 1.0, 4])) == pytest.approx(
            value, abs=1e-6
        )
        assert gain(sure, "softmax", torch.tensor([0, value or 1.0, 0]), 1) == (value or 1.0)


def test_a_fresh_layer_is_the_base_model_with_orthogonal_bases():
    layer = fresh_layer(10, 12, 5, 4, torch.Generator().manual_seed(0))
    assert not layer.up.any()
    assert torch.equal(layer.bases[0], torch.eye(5))
    torch.testing.assert_close(layer.bases.mT @ layer.bases, torch.eye(5).expand(4, 5, 5))
    assert len(layer.bases.flatten(1).unique(dim=0)) == 4


@pytest.mark.parametrize(
    ("progress", "value"),
    [(0.29, 0), (0.35, 0.5), (0.40, 1), (0.43, 1), (0.45, 1), (0.5, 0.5), (1, 0)],
)
def test_a_window_is_fully_on_inside_and_fades_outside(progress, value):
    assert Window(0.40, 0.45, 0.2).at(progress) == pytest.approx(value)
    assert Window(0.40, 0.45).at(progress) == (value == 1)


@pytest.mark.parametrize("values", [(0.5, 0.4), (-1, 1), (float("nan"), 1), (0, 1, float("nan"))])
def test_a_bad_window_is_refused(values):
    with pytest.raises(SBAError):
        Window(*values)


def test_a_gate_stays_in_fp32_and_asks_nothing_of_autocast_unless_it_is_on(monkeypatch):
    gate, z = random_look({"a": (2, 2)}, 6, gate="projected").gate, torch.randn(2, 6)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = gate.logits(z)
    monkeypatch.delattr(torch, "autocast")  # On DirectML any use of it raises.
    assert torch.equal(gate.logits(z), under_autocast)

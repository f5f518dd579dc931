import pytest
import torch

from sba_core.adapter import Adapter
from sba_core.controls import Controls, Prompt, UnknownWords, look_numbers
from sba_core.errors import SBAError
from tests.adapters import random_adapter, random_look

SIZES = {"a": (3, 3)}


def adapter_of(*words):
    return Adapter(tuple(random_look(SIZES, words=text) for text in words))


def test_a_look_is_called_by_its_words_by_always_on_or_by_having_none():
    adapter = adapter_of("ink", "pink", "", "neon")
    assert Controls().called(adapter, "pink") == [False, True, True, False]
    assert Controls(always_on={4, 9}).called(adapter, "") == [False, False, True, True]


def test_the_negative_follows_the_positive_and_adds_its_own():
    adapter = adapter_of("ink", "neon", "ink neon")
    assert Controls().called(adapter, "ink", "neon") == [True, True, False]


def test_gate_prompt_chooses_for_every_row():
    controls = Controls(gate_prompt=Prompt("neon", torch.zeros(2)))
    assert controls.called(adapter_of("ink", "neon"), "ink", "ink") == [False, True]


def test_with_unknown_words_a_lone_look_acts_and_of_several_those_that_need_none():
    assert Controls().called(adapter_of("ink"), None) == [True]
    assert Controls().called(adapter_of("ink", ""), None) == [False, True]
    assert Controls(always_on={1}).called(adapter_of("ink", "neon"), None) == [True, False]
    with pytest.raises(UnknownWords):
        Controls().called(adapter_of("ink", "neon"), None)


@pytest.mark.parametrize(
    "bad",
    [
        {"sliders": [4.1]},
        {"sliders": [1, -5]},
        {"sliders": [float("nan")]},
        {"gate_override": 2},
        {"gate_override": float("nan")},
        {"strength": float("inf")},
        {"block_weights": {"middle_block": float("nan")}},
    ],
)
def test_bad_controls_name_the_file(bad):
    with pytest.raises(SBAError, match="ink.safetensors"):
        Controls(**bad).check(random_adapter(SIZES, name="ink.safetensors"))


def test_always_on_is_read_as_people_type_it():
    assert look_numbers(" 1,3  12, ") == {1, 3, 12}
    for text in ("ink", "0", "1.5", "-1"):
        with pytest.raises(SBAError, match="such as 1, 3"):
            look_numbers(text)

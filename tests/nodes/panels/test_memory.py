import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

NAMES = "abcdef"
orders = st.lists(st.sampled_from(NAMES), min_size=1, unique=True)
anything = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["name", "origin", "sliders", "values", "on"]), inner)
    ),
    max_leaves=12,
)


@pytest.fixture(scope="module")
def memory(comfy):
    return comfy.pack("nodes.panels.memory")


def seated(memory, seats, sliders, always_on=()):
    values = [*sliders, *[1.0] * 16][:16]
    return memory.reseated(memory.Widgets(values, set(always_on), None), seats)


@given(
    changes=st.lists(orders, min_size=1, max_size=6),
    values=st.lists(st.floats(-4, 4), min_size=6, max_size=6),
    on=st.sets(st.integers(1, 6)),
)
def test_values_stay_with_their_looks_through_any_changes(memory, changes, values, on):
    settings = seated(memory, [memory.Seat(name, "", 1) for name in NAMES], values, on)
    for order in changes:
        stored = settings._replace(memory=json.loads(json.dumps(settings.memory)))
        settings = memory.reseated(stored, [memory.Seat(name, "", 1) for name in order])
        for place, name in enumerate(order):
            assert settings.sliders[place] == values[NAMES.index(name)]
            assert (place + 1 in settings.always_on) == (NAMES.index(name) + 1 in on)


def test_looks_of_one_name_go_by_their_entry_and_a_pasted_look_by_its_name(memory):
    early, late = memory.Seat("ink", "3", 1), memory.Seat("ink", "4", 1)
    settings = memory.reseated(seated(memory, [early, late], [0.5, 2]), [late])
    assert settings.sliders[:2] == [2, 1]
    assert memory.reseated(settings, [late._replace(origin="9")]).sliders[0] == 2


def test_a_look_left_alone_gives_its_strength_to_all_its_bases(memory):
    owl, fox = memory.Seat("owl", "", 1), memory.Seat("fox", "", 1)
    settings = memory.reseated(seated(memory, [fox, owl], [2, 0.5]), [owl._replace(sliders=3)])
    assert settings.sliders[:4] == [0.5, 0.5, 0.5, 1]
    assert memory.reseated(settings, [fox, owl]).sliders[:3] == [2, 0.5, 1]


@given(stored=anything)
def test_a_damaged_memory_gives_sound_sliders(memory, stored):
    settings = memory.Widgets([2.0] * 16, {1}, stored)
    sliders = memory.reseated(settings, [memory.Seat("a", "", 2)]).sliders
    assert len(sliders) == 16 and all(abs(value) <= 4 for value in sliders)

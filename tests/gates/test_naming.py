import torch
from hypothesis import given
from hypothesis import strategies as st

from sba_core.adapter import Gate
from sba_core.gates.naming import PROGRESS, name_bases


def names_for(logits):
    """Of a gate that gives these logits `[T, P, K]`."""
    count = logits.shape[-1]
    return name_bases(Gate(torch.zeros(1, count), torch.eye(count)[None]), logits)


def peaking_at(*places):
    return -200 * (PROGRESS[:, None, None] - torch.tensor(places)).square()


def test_bases_are_ordered_and_named_by_their_steps():
    names = names_for(peaking_at(0.9, 0.1, 0.5))
    assert list(names.items()) == [(1, "early steps"), (2, "middle steps"), (0, "late steps")]


def test_bases_of_one_stage_are_told_apart_by_their_stretch():
    names = names_for(peaking_at(0.0, 0.12, 0.26, 0.45))
    assert list(names.values()) == ["steps 0-5%", "steps 10-20%", "steps 25-35%", "late steps"]


@given(st.integers(1, 16), st.sampled_from([0.0, 0.1, 1.0, 30.0]), st.integers(0, 99))
def test_no_two_names_are_alike(count, spread, seed):
    generator = torch.Generator().manual_seed(seed)
    names = names_for(spread * torch.randn(len(PROGRESS), 3, count, generator=generator))
    assert len(set(names.values())) == count

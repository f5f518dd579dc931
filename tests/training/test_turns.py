from hypothesis import given
from hypothesis import strategies as st

from sba_core.training.turns import even_shares, next_turns

LENGTHS = st.lists(st.integers(0, 60), min_size=1, max_size=5)


@given(st.integers(0, 1000), st.integers(1, 16))
def test_shares_are_even_and_add_up(total, count):
    shares = even_shares(total, count)
    assert sum(shares) == total and max(shares) - min(shares) <= 1


@given(LENGTHS, st.integers(1, 100))
def test_a_round_brings_all_looks_equally_far(lengths, steps):
    turns = next_turns([0] * len(lengths), lengths, steps)
    assert sum(turns) == min(steps, sum(lengths))
    behind = [(taken - 0.5) / n for taken, n in zip(turns, lengths, strict=True) if n]
    ahead = [(taken + 0.5) / n for taken, n in zip(turns, lengths, strict=True) if n]
    assert max(behind, default=0) <= min(ahead, default=0)


@given(LENGTHS, st.integers(1, 100), st.integers(0, 100))
def test_a_round_that_is_stopped_anywhere_ends_where_it_would_have(lengths, steps, stop):
    turns = next_turns([0] * len(lengths), lengths, steps)
    taken = []
    for turn in turns:
        taken.append(min(turn, stop - sum(taken)))
    rest = next_turns(taken, lengths, steps - sum(taken))
    assert [a + b for a, b in zip(taken, rest, strict=True)] == turns

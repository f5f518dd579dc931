import torch
from hypothesis import given
from hypothesis import strategies as st

from sba_core.lora.pieces import BIAS, added, as_layer, scaled
from tests.loras import pieces_of

CONVOLUTION = "input_blocks.1.0.in_layers.2"
sizes = st.integers(1, 6)


def change_of(pieces):
    down, up, bases = (tensor.float() for tensor in as_layer(CONVOLUTION, pieces))
    return (up * bases) @ down.flatten(1)


@given(sizes, sizes, sizes, st.sampled_from([1, 1e-3]))
def test_a_loha_is_the_product_of_its_halves_even_where_fp16_would_underflow(rows, d_in, r, size):
    pieces = pieces_of("loha", (rows, d_in, 3, 3), r)
    pieces = {end: (t * size if end.endswith("_a") else t).half() for end, t in pieces.items()}
    halves = [pieces[f"hada_w{i}_a"].float() @ pieces[f"hada_w{i}_b"].float() for i in (1, 2)]
    expected = 1.5 / r * halves[0] * halves[1]
    assert (change_of(pieces) - expected).norm() < 3e-3 * expected.norm()


def test_a_loha_that_would_rival_the_model_in_size_stays_as_it_is():
    assert as_layer(CONVOLUTION, pieces_of("loha", (4, 4, 3, 3), 16)).rank == 256
    assert as_layer(CONVOLUTION, pieces_of("loha", (4, 4, 3, 3), 17)) is None


@given(sizes, sizes, st.floats(-4, 4))
def test_parts_add_and_scale_as_their_changes_do(rank, other_rank, factor):
    one = pieces_of("lora", (5, 4, 3, 3), rank) | {BIAS: torch.randn(5)}
    other = pieces_of("tucker", (5, 4, 3, 3), other_rank) | {BIAS: torch.randn(5)}
    total = added([scaled(one, factor), other])
    torch.testing.assert_close(change_of(total), factor * change_of(one) + change_of(other))
    torch.testing.assert_close(total[BIAS], factor * one[BIAS] + other[BIAS])

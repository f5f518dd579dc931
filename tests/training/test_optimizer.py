from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from sba_core.adapter import Look, fresh_layer
from sba_core.gates.start import author_gate
from sba_core.training.optimizer import MUON_SIZE, Optimizer, muon_direction, orthogonalised
from sba_core.training.parameters import Parameters


def small_parameters(sizes):
    generator = torch.Generator().manual_seed(0)
    layers = {str(i): fresh_layer(*size, 3, generator) for i, size in enumerate(sizes)}
    return Parameters(Look(layers, author_gate(5, len(layers), 3)), torch.device("cpu"))


@given(st.integers(1, 12), st.integers(1, 40), st.sampled_from([1e-12, 1.0, 1e9]))
def test_orthogonalising_keeps_the_directions_and_evens_their_sizes(rank, width, scale):
    count = min(rank, width)
    generator = torch.Generator().manual_seed(rank * width)
    left = torch.linalg.qr(torch.randn(rank, count, generator=generator)).Q
    right = torch.linalg.qr(torch.randn(width, count, generator=generator)).Q
    matrix = left * torch.logspace(0, -2, count) @ right.T * scale
    inner = left.T @ orthogonalised(matrix[None])[0] @ right
    assert inner.diag().min() > 0.65 and inner.diag().max() < 1.25
    torch.testing.assert_close(inner, inner.diag().diag(), atol=1e-3, rtol=0)


class TF32(TorchDispatchMode):
    """Products keep ten bits of each factor, as on a card where another pack has allowed TF32."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "bmm" in op.name():
            factors = [(x.view(torch.int32) & ~0x1FFF).view(torch.float32) for x in args[-2:]]
            args = (*args[:-2], *factors)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("rank", [2, 16])
def test_nearly_dependent_rows_do_not_explode_under_tf32(rank):
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.randn, generator=generator)
    stack = draw(50, rank, 1) @ draw(50, 1, 256) + 1e-4 * draw(50, rank, 256)
    with TF32():
        result = orthogonalised(stack)
    assert torch.linalg.matrix_norm(result, 2).max() < 1.25


def test_rows_and_matrices_of_zeros_stay_zero():
    stack = torch.randn(2, 4, 9)
    stack[0, 1] = stack[1] = 0
    result = orthogonalised(stack)
    assert not result[0, 1].any() and not result[1].any() and result[0, 0].any()


def test_a_loud_channel_takes_no_more_of_a_step_than_the_others_and_a_dead_one_none():
    generator = torch.Generator().manual_seed(0)
    spread = torch.ones(1, 8, 64)
    spread[..., 0], spread[..., 1] = 100, 0
    momentum = spread * torch.randn(1, 8, 64, generator=generator)
    step = muon_direction(momentum, spread.square())
    columns = step[0].norm(dim=0)
    assert columns[0] < 1.5 * columns[2:].mean() and columns[1] == 0
    assert orthogonalised(momentum)[0, :, 0].norm() > 2 * columns[2:].mean()
    assert not muon_direction(0 * momentum, 0 * spread).any()


def test_adamw_takes_torchs_steps():
    parameters = small_parameters([(6, 7, 2), (7, 7, 3)])
    theirs = parameters.values.detach().clone().requires_grad_()
    peer = torch.optim.AdamW([theirs], 0.01, (0.9, 0.99), weight_decay=0)
    ours = Optimizer(parameters, gate_pace=1)
    for _ in range(5):
        theirs.grad = torch.randn_like(theirs)
        ours.step(theirs.grad.clone(), 0.01, muon=False)
        peer.step()
    torch.testing.assert_close(parameters.values, theirs)


def test_muon_steps_each_factor_by_itself_though_it_batches_them():
    parameters = small_parameters([(16, 16, 2), (16, 24, 2), (24, 16, 4), (16, 16, 2)])
    before = parameters.values.detach().clone()
    gradient = torch.randn_like(before)
    parameters.layers(gradient)["0"].down.mul_(1000)
    Optimizer(parameters).step(gradient.clone(), 0.01)

    steps = parameters.layers(before - parameters.values.detach())
    for name, slope in parameters.layers(gradient).items():
        for step, direction in ((steps[name].down, slope.down), (steps[name].up.T, slope.up.T)):
            size = 0.01 * MUON_SIZE * direction.shape[1] ** 0.5
            alone = muon_direction(direction[None], direction[None].square())[0]
            torch.testing.assert_close(step, size * alone)
            assert step.square().mean().sqrt() == pytest.approx(0.01 * MUON_SIZE, rel=0.35)


def test_more_layers_of_a_shape_add_no_operation_to_a_step():
    counts = []
    for layers in (2, 40):
        parameters = small_parameters([(16, 24, 2)] * layers)
        optimizer, gradient = Optimizer(parameters), torch.randn_like(parameters.values)
        with torch.profiler.profile() as profile:
            optimizer.step(gradient, 0.01)
        counts.append(sum(event.cpu_parent is None for event in profile.events()))
    assert counts[0] == counts[1]

import logging

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sba_core.controls import Controls
from sba_core.errors import SBAError
from sba_core.sampling import in_place
from sba_core.sampling.banks import pack
from sba_core.sampling.stack import Stack
from tests.adapters import literal_update, random_adapter

CPU = torch.device("cpu")
QKV = [f"b.attn1.to_{letter}" for letter in "qkv"]
SIZES = dict.fromkeys(QKV, (6, 10)) | {
    "b.attn2.to_k": (7, 10),
    "b.attn2.to_v": (7, 10),
    "b.time": (5, 3),
}

forms = st.fixed_dictionaries({
    "rank": st.sampled_from([1, 4, [2, 3], [3, 20, 30], 70]),
    "gate": st.sampled_from(["shared", "projected", "per layer", "constant"]),
    "rule": st.sampled_from(["softmax", "independent"]),
    "diagonal": st.booleans(),
    "activation": st.sampled_from(["silu", "none"]),
    "seed": st.integers(0, 99),
})  # fmt: skip
settings = st.fixed_dictionaries({
    "strength": st.sampled_from([1.0, -0.7, 2.0]),
    "override": st.sampled_from([0.0, 0.4, 1.0]),
    "sliders": st.sampled_from([[1, 1, 1], [0, 2.5, 0.3]]),
})  # fmt: skip
subsets = st.lists(st.sampled_from(list(SIZES)), min_size=1, unique=True) | st.just(list(SIZES))


@pytest.fixture
def linears():
    return {name: nn.Linear(*size).requires_grad_(False) for name, size in SIZES.items()}


@given(
    st.lists(st.tuples(forms, settings, subsets), min_size=1, max_size=3),
    st.booleans(),
    st.booleans(),
)
def test_any_stack_adds_each_adapters_literal_update(linears, parts, same_input, with_grad):
    adapters = [random_adapter({n: SIZES[n] for n in names}, 8, **form) for form, _, names in parts]
    applied = [
        (a, Controls(*map(part[1].get, ("strength", "override", "sliders"))))
        for a, part in zip(adapters, parts, strict=True)
    ]
    z, shared = (
        torch.randn(3, 8),
        {d: torch.randn(3, 5, d) for d in (6, 7)} | {5: torch.randn(3, 5)},
    )
    inputs = {
        n: shared[d] if same_input else torch.randn_like(shared[d]) for n, (d, _) in SIZES.items()
    }
    stack = Stack(applied, linears, CPU, torch.float32)
    for _ in range(2):  # The second call knows which siblings have parted.
        with torch.set_grad_enabled(with_grad), stack.acting(z):
            outputs = {name: linears[name](x) for name, x in inputs.items()}
        for name, x in inputs.items():
            expected = linears[name](x) + sum(
                literal_update(adapter, name, x, z, **part[1])
                for adapter, part in zip(adapters, parts, strict=True)
                if name in adapter.layers
            )
            torch.testing.assert_close(outputs[name], expected, atol=1e-4, rtol=1e-4)


def test_gradients_pass_through_a_stack_made_in_inference_mode(linears):
    x, z = torch.randn(2, 5, requires_grad=True), torch.randn(2, 8)
    with torch.inference_mode():
        stack = Stack([(random_adapter(SIZES, 8), Controls())], linears, CPU, torch.float32)
    with stack.acting(z):
        adapted = linears["b.time"](x)
    literal = linears["b.time"](x) + literal_update(random_adapter(SIZES, 8), "b.time", x, z)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (adapted, literal)))


def test_alike_adapters_share_one_pass_even_with_uneven_ranks():
    adapters = tuple(random_adapter(SIZES, rank=[2, 9], seed=seed) for seed in range(3))
    banks = pack(adapters, torch.float32)
    assert sum(len(bank.down) for bank in banks) == len(SIZES)
    assert QKV in [group for bank in banks for group in bank.siblings]


def test_another_packs_forward_is_called_and_put_back_even_on_cancel(linears):
    layer, x, z = linears["b.time"], torch.randn(2, 5), torch.randn(2, 8)
    theirs = layer.forward = lambda x: torch.zeros(len(x), 3)
    adapter = random_adapter(SIZES, 8)
    stack = Stack([(adapter, Controls())], linears, CPU, torch.float32)
    with pytest.raises(KeyboardInterrupt), stack.acting(z):
        torch.testing.assert_close(layer(x), literal_update(adapter, "b.time", x, z))
        raise KeyboardInterrupt
    assert layer.forward is theirs
    assert "forward" not in vars(linears[QKV[0]])


def test_unexplained_rows_are_an_error(linears):
    stack = Stack([(random_adapter(SIZES, 8), Controls())], linears, CPU, torch.float32)
    with pytest.raises(SBAError, match="4 rows in a call of 2"), stack.acting(torch.randn(2, 8)):
        linears["b.time"](torch.randn(4, 5))


def test_torch_takes_over_with_one_log_line_where_the_kernel_cannot_run(
    linears, monkeypatch, caplog
):
    """The real kernel fails here, as it has no card to build for."""
    from sba_core.sampling.kernel import triton_update

    monkeypatch.setattr(in_place, "_updates", {CPU: triton_update})
    adapter, x, z = random_adapter(SIZES, 8), torch.randn(2, 5), torch.randn(2, 8)
    expected = linears["b.time"](x) + literal_update(adapter, "b.time", x, z)
    stack = Stack([(adapter, Controls())], linears, CPU, torch.float32)
    with caplog.at_level(logging.INFO, "sba"), torch.no_grad(), stack.acting(z):
        for _ in range(2):
            torch.testing.assert_close(linears["b.time"](x), expected)
    assert caplog.text.count("Triton is not usable") == 1

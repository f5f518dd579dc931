import importlib.util

import pytest
import torch
import triton
from hypothesis import given
from hypothesis import strategies as st
from triton.backends.compiler import GPUTarget

from sba_core.formula import update
from sba_core.sampling import kernel

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
cases = st.fixed_dictionaries({
    "layers": st.integers(1, 3), "rows": st.integers(1, 3), "tokens": st.sampled_from([1, 16, 37]),
    "d_in": st.sampled_from([5, 128, 150]), "d_out": st.sampled_from([3, 128, 131]),
    "rank": st.sampled_from([1, 8, 17, 128]), "diagonal": st.booleans(), "strided": st.booleans(),
    "activation": st.sampled_from(["silu", "none"]),
})  # fmt: skip


@pytest.fixture(scope="module")
def interpreted():
    """A second copy of the module, as Triton chooses its interpreter when a kernel is defined."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        module = importlib.util.module_from_spec(kernel.__spec__)
        kernel.__spec__.loader.exec_module(module)
        yield module


def check(
    run, device, dtype, layers, rows, tokens, d_in, d_out, rank, diagonal, strided, activation
):
    def draw(*shape, scale=1.0):
        return (torch.randn(shape) * scale).to(device, dtype)

    x = draw(rows, tokens, 2 * d_in)[..., 1::2] if strided else draw(rows, tokens, d_in)
    down, up = (
        draw(layers, rank, d_in, scale=d_in**-0.5),
        draw(layers, rank, d_out, scale=rank**-0.5),
    )
    mix = draw(layers, rows, rank) if diagonal else draw(layers, rows, rank, rank, scale=rank**-0.5)
    memory = draw(layers, rows + 1, tokens, d_out)  # The extra row must stay untouched.
    expected = memory.double()
    for i in range(layers):
        parts = (tensor.double() for tensor in (x, down[i], mix[i], up[i].T))
        expected[i, :rows] += update(*parts, activation)
    run(x, [y[:rows] for y in memory], down, mix, up, activation)
    assert (memory - expected).abs().max() < TOLERANCES[dtype] * expected.abs().max()


@given(case=cases, dtype=st.sampled_from([torch.float32, torch.float16]))
def test_the_kernel_matches_the_formula_in_the_interpreter(interpreted, case, dtype):
    check(interpreted.triton_update, "cpu", dtype, **case)


@pytest.mark.gpu
@given(case=cases, dtype=st.sampled_from(list(TOLERANCES)))
def test_the_kernel_matches_the_formula_on_a_gpu(case, dtype):
    for more in (0, 5):  # The second launch is direct, and of another size.
        check(kernel.triton_update, "cuda", dtype, **case | {"tokens": case["tokens"] + more})


@pytest.mark.parametrize(
    ("capability", "name", "dtype", "rank"),
    [
        (90, "fp16", torch.float16, 8),
        (86, "bf16", torch.bfloat16, 128),
        (75, "fp16", torch.float16, 24),
    ],
)
def test_the_kernel_builds_for_real_cards_within_their_shared_memory(
    capability, name, dtype, rank, monkeypatch
):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    names = kernel.fused_update.arg_names
    fixed = dict(
        zip(names[8:], kernel.constants(1280, 1280, rank, False, True, dtype), strict=True)
    )
    signature = (
        dict.fromkeys(names[:7], f"*{name}") | {"tokens": "i32"} | dict.fromkeys(fixed, "constexpr")
    )
    aligned = {(i,): [["tt.divisibility", 16]] for i in (0, 1, 2, 3, 4, 6)}
    source = triton.compiler.ASTSource(kernel.fused_update, signature, fixed, aligned)
    built = triton.compile(source, GPUTarget("cuda", capability, 32))
    assert built.metadata.shared <= 48 * 1024

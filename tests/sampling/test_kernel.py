"""The Triton kernel, and the check that decides whether it is used."""

import importlib.util

import pytest
import torch
import triton
from hypothesis import given
from hypothesis import strategies as st
from triton.backends.compiler import GPUTarget

from sba_core.formula import hidden
from sba_core.sampling import fused, kernel
from sba_core.sampling.factors import Factors
from sba_core.sampling.fused import CheckedKernel

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
cases = st.fixed_dictionaries({
    "layers": st.integers(1, 3), "rows": st.integers(1, 3), "tokens": st.sampled_from([1, 16, 37]),
    "d_in": st.sampled_from([5, 128, 150]), "d_out": st.sampled_from([3, 128, 131]),
    "rank": st.sampled_from([1, 8, 17, 128]), "strided": st.booleans(), "gain": st.booleans(),
    "mix": st.sampled_from(["folded", "diagonal", "dense"]),
    "activation": st.sampled_from(["silu", "none"]),
})  # fmt: skip


@pytest.fixture(scope="module")
def interpreted():
    """A second copy of the module, as Triton chooses its interpreter when a kernel is defined."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        module = importlib.util.module_from_spec(kernel.__spec__)
        kernel.__spec__.loader.exec_module(module)
        yield module.Launch


def problem(
    device="cpu", dtype=torch.float32, layers=2, rows=2, tokens=5, d_in=16, d_out=8, rank=4,
    mix="dense", gain=False, strided=False, activation="silu",
):  # fmt: skip
    """x, the factors, and outputs with one row too many, which must stay untouched."""

    def draw(*shape):
        return (torch.randn(shape) / shape[-1] ** 0.5).to(device, dtype)

    x = draw(rows, tokens, 2 * d_in)[..., 1::2] if strided else draw(rows, tokens, d_in)
    mixes = {"diagonal": draw(layers, rows, rank), "dense": draw(layers, rows, rank, rank)}
    gains = draw(layers, rows, rank) * rank**0.5 if gain else None
    down, up = draw(layers, rank, d_in) * d_in**0.5, draw(layers, rank, d_out)
    return (
        x,
        Factors(down, up, mixes.get(mix), gains, activation),
        draw(layers, rows + 1, tokens, d_out),
    )


def check(launch, device, dtype, **case):
    x, factors, memory = problem(device, dtype, **case)
    ones = torch.ones(*factors.down.shape[:1], len(x), case["rank"], device=device)
    mix = ones if factors.mix is None else factors.mix
    gain = ones if factors.gain is None else factors.gain
    expected = memory.double()
    for i, (down, up) in enumerate(zip(factors.down, factors.up, strict=True)):
        h = hidden(x.double(), down.double(), mix[i].double(), factors.activation)
        expected[i, :-1] += h * gain[i, :, None] @ up.double()
    assert CheckedKernel(launch).add(x, [y[:-1] for y in memory], factors)
    assert (memory - expected).abs().max() < TOLERANCES[dtype] * expected.abs().max()


@given(case=cases, dtype=st.sampled_from([torch.float32, torch.float16]))
def test_the_kernel_passes_its_check_and_matches_the_formula(interpreted, case, dtype):
    check(interpreted, "cpu", dtype, **case)


@pytest.mark.gpu
@given(case=cases, dtype=st.sampled_from(list(TOLERANCES)))
def test_the_kernel_matches_the_formula_on_a_gpu(case, dtype):
    for more in (0, 5):  # The second launch is of another size.
        check(kernel.Launch, "cuda", dtype, **case | {"tokens": case["tokens"] + more})


@pytest.mark.parametrize("fault", ["no activation", "one layer", "not a number", "no card"])
def test_a_faulty_kernel_changes_nothing_and_logs_one_line(interpreted, fault, caplog):
    def faulty(x, ys, factors):
        if fault == "no card":  # The real kernel has nothing to build for here.
            return kernel.Launch(x, ys, factors)
        if fault == "one layer":
            return interpreted(x, ys[:1], factors.of_layer(0))
        if fault == "not a number":
            return interpreted(x * torch.nan, ys, factors)
        return interpreted(x, ys, factors._replace(activation="none"))

    checked = CheckedKernel(faulty)
    for rank in (4, 4, 5):
        x, factors, memory = problem(rank=rank)
        memory *= 1e6  # so large that an error would be lost in their rounding
        before = memory.clone()
        assert not checked.add(x, [y[:-1] for y in memory], factors)
        assert torch.equal(memory, before)
    assert caplog.text.count("using torch in place of Triton") == 1


def test_an_update_of_zero_proves_nothing(interpreted):
    x, factors, memory = problem()
    checked = CheckedKernel(interpreted)
    checked.add(x, [y[:-1] for y in memory], factors._replace(up=0 * factors.up))
    assert not checked.sound


@pytest.mark.parametrize(
    ("capability", "switch", "used"),
    [((8, 0), "", True), ((7, 5), "", False), ((9, 0), "0", False)],
)
def test_triton_is_used_from_sm_80_unless_switched_off(monkeypatch, capability, switch, used):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setenv("SBA_TRITON", switch)
    assert (fused.kernel_on.__wrapped__(torch.device("cuda")) is not None) == used


@pytest.mark.parametrize(
    ("capability", "dtype", "form"),
    [
        (90, torch.float16, {"rank": 8, "mix": "folded"}),
        (80, torch.bfloat16, {"rank": 128, "gain": True}),
    ],
)
def test_the_kernel_builds_for_real_cards_within_their_shared_memory(
    capability, dtype, form, monkeypatch
):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    _, factors, _ = problem(dtype=dtype, d_in=1280, d_out=1280, **form)
    names = kernel.fused_update.arg_names
    fixed = dict(zip(names[9:], kernel.constants(factors), strict=True))
    signature = dict.fromkeys(names[:8], "*fp16" if dtype == torch.float16 else "*bf16")
    signature |= {"tokens": "i32"} | dict.fromkeys(fixed, "constexpr")
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(6)}
    source = triton.compiler.ASTSource(kernel.fused_update, signature, fixed, aligned)
    built = triton.compile(source, GPUTarget("cuda", capability, 32))
    assert built.metadata.shared <= 48 * 1024
    assert "mma" in built.asm["ptx"]

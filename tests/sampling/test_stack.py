import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sba_core.adapter import Adapter, Layer
from sba_core.controls import Controls
from sba_core.errors import SBAError
from sba_core.sampling import layers
from sba_core.sampling.banks import pack
from sba_core.sampling.stack import Stack
from tests.adapters import literal_update, random_look

CPU = torch.device("cpu")
QKV = [f"b.attn1.to_{letter}" for letter in "qkv"]
TEXT = [f"{block}.attn2.to_{letter}" for block in "bc" for letter in "kv"]
SIZES = dict.fromkeys(QKV, (6, 10)) | dict.fromkeys(TEXT, (7, 10)) | {"b.time": (5, 3)}

forms = st.fixed_dictionaries({
    "rank": st.sampled_from([1, 4, [2, 3], [3, 20, 30], 70]),
    "bases": st.sampled_from([1, 3]),
    "gate": st.sampled_from(["shared", "projected", "per layer", "constant"]),
    "rule": st.sampled_from(["softmax", "independent"]),
    "diagonal": st.booleans(),
    "activation": st.sampled_from(["silu", "none"]),
    "seed": st.integers(0, 99),
})  # fmt: skip
controls = st.builds(
    Controls,
    strength=st.sampled_from([1.0, -0.7]),
    gate_override=st.sampled_from([0.0, 0.4, 1.0]),
    sliders=st.sampled_from([[1, 1, 1], [-2, -2, -2], [2.5, 0, -0.3]]),
)
subsets = st.lists(st.sampled_from(list(SIZES)), min_size=1, unique=True) | st.just(list(SIZES))
amounts = st.sampled_from([[1.0, 1.0, 1.0], [0.5, 0.0, 1.0]])  # by row


class TorchKernel:
    """Takes the kernel's place, so that the calls around it are tested on a CPU."""

    def __init__(self, sound):
        self.sound = sound

    def add(self, x, ys, factors):
        for y, update in zip(ys, factors.updates(x) * self.sound, strict=True):
            y += update.view(y.shape)
        return self.sound


@pytest.fixture
def linears():
    return {name: nn.Linear(*size).requires_grad_(False) for name, size in SIZES.items()}


def stack_of(linears, *looks):
    return Stack(Controls().terms(Adapter(looks)), linears, CPU, torch.float32)


@given(
    parts=st.lists(st.tuples(forms, controls, subsets, amounts), min_size=1, max_size=3),
    rows=st.sampled_from([1, 3]),
    same_input=st.booleans(),
    path=st.sampled_from(["torch", "autograd", "kernel", "refused kernel"]),
)
def test_any_stack_adds_each_looks_literal_update(linears, parts, rows, same_input, path):
    looks = [random_look({n: SIZES[n] for n in names}, 8, **form) for form, _, names, _ in parts]
    terms = [part[1].terms(Adapter((look,)))[0] for look, part in zip(looks, parts, strict=True)]
    by_row = [[part[3][row] for part in parts] for row in range(rows)]
    z, shared = torch.randn(rows, 8), {6: torch.randn(3, 5, 6), 7: torch.randn(3, 4, 7)}
    shared[5] = torch.randn(3, 5)
    inputs = {
        n: shared[d] if same_input else torch.randn_like(shared[d]) for n, (d, _) in SIZES.items()
    }

    expected = {name: linears[name](x) for name, x in inputs.items()}
    for look, (_, set_to, names, amount) in zip(looks, parts, strict=True):
        strengths = [set_to.strength * amount[row % rows] for row in range(3)]
        steering = strengths, set_to.gate_override, set_to.sliders[: look.num_bases]
        for name in names:
            expected[name] += literal_update(look, name, inputs[name], z.expand(3, -1), *steering)

    stack = Stack(terms, linears, CPU, torch.float32)
    with pytest.MonkeyPatch.context() as patch, torch.set_grad_enabled(path == "autograd"):
        if "kernel" in path:
            patch.setattr(layers, "kernel_for", lambda _: TorchKernel(path == "kernel"))
        for _ in range(2):  # The second call knows which siblings have parted.
            with stack.adapted(z, by_row):
                outputs = {name: linears[name](x) for name, x in inputs.items()}
            torch.testing.assert_close(outputs, expected, atol=2e-4, rtol=1e-4)


@given(
    kernel=st.sampled_from([1, 3]),
    stride=st.sampled_from([1, 2]),
    mode=st.sampled_from(["zeros", "circular"]),
    rows=st.sampled_from([1, 2]),
    form=forms,
)
def test_a_convolution_adds_the_update_of_each_patch_of_pixels(kernel, stride, mode, rows, form):
    convolution = nn.Conv2d(4, 5, kernel, stride, kernel // 2, padding_mode=mode)
    flat = random_look({"c": (4 * kernel**2, 5)}, 8, **form)
    down, up, bases = flat.layers["c"]
    look = random_look({"c": (4 * kernel**2, 5)}, 8, **form)
    look.layers["c"] = Layer(down.view(-1, 4, kernel, kernel), up, bases)
    x, z = torch.randn(2, 4, 6, 7), torch.randn(rows, 8)

    padded = F.pad(x, [kernel // 2] * 4, mode.replace("zeros", "constant"))
    patches = F.unfold(padded, kernel, stride=stride).mT
    base = convolution(x)
    expected = base + literal_update(flat, "c", patches, z.expand(2, -1)).mT.reshape(base.shape)
    with torch.no_grad(), stack_of({"c": convolution}, look).adapted(z):
        torch.testing.assert_close(convolution(x), expected, atol=1e-4, rtol=1e-4)


def test_gradients_pass_through_a_stack_made_in_inference_mode(linears):
    x, z = torch.randn(2, 5, requires_grad=True), torch.randn(2, 8)
    with torch.inference_mode():
        stack = stack_of(linears, random_look(SIZES, 8))
    with stack.adapted(z):
        adapted = linears["b.time"](x)
    literal = linears["b.time"](x) + literal_update(random_look(SIZES, 8), "b.time", x, z)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (adapted, literal)))


def test_under_autocast_the_update_follows_the_layers_own_precision(linears):
    look, x, z = random_look(SIZES, 8, size=1), torch.randn(2, 4, 6), torch.randn(1, 8)
    expected = linears[QKV[0]](x) + literal_update(look, QKV[0], x, z.expand(2, -1))
    with torch.no_grad(), torch.autocast("cpu"), stack_of(linears, look).adapted(z):
        torch.testing.assert_close(linears[QKV[0]](x), expected.bfloat16(), atol=0.05, rtol=0.05)


def test_alike_looks_share_one_pass_even_with_uneven_ranks():
    looks = tuple(random_look(SIZES, rank=[2, 9], seed=seed) for seed in range(3))
    banks = pack(Controls().terms(Adapter(looks)), CPU, torch.float32)
    groups = [set(group) for bank in banks for group in bank.siblings]
    assert sorted(groups, key=len) == [{"b.time"}, set(QKV), set(TEXT)]


def test_another_packs_forward_is_called_and_put_back_even_on_cancel(linears):
    layer, x, z = linears["b.time"], torch.randn(2, 5), torch.randn(2, 8)
    theirs = layer.forward = lambda x: torch.zeros(len(x), 3)
    look = random_look(SIZES, 8)
    with pytest.raises(KeyboardInterrupt), stack_of(linears, look).adapted(z):
        torch.testing.assert_close(layer(x), literal_update(look, "b.time", x, z))
        raise KeyboardInterrupt
    assert layer.forward is theirs
    assert "forward" not in vars(linears[QKV[0]])


def test_unexplained_rows_are_an_error_where_the_rows_differ(linears):
    stack = stack_of(linears, random_look(SIZES, 8))
    with (
        pytest.raises(SBAError, match="4 pictures of a batch of 2"),
        stack.adapted(torch.randn(2, 8)),
    ):
        linears["b.time"](torch.randn(4, 5))

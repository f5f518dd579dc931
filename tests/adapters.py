"""Random adapters and LoRAs that really act, and the design's formula written out literally."""

from contextlib import contextmanager

import torch
from safetensors.torch import save_file

from sba_core.adapter import Adapter, Gate, Layer, Look
from sba_core.sdxl import select

DEMO_Z = 256 + 1280


def random_adapter(
    sizes, z_width=DEMO_Z, *, family="sdxl", metadata=None, name="the adapter", **options
):
    """Of one look, with the options of `random_look`."""
    return Adapter((random_look(sizes, z_width, **options),), family, metadata or {}, name)


def random_look(
    sizes, z_width=DEMO_Z, *, rank=4, bases=3, gate="shared", rule="softmax", diagonal=False,
    activation="silu", seed=0, size=0.1, **fields,
):  # fmt: skip
    """`sizes` maps names to (d_in, d_out). The layers cycle through `rank`, if it is a list."""
    generator = torch.Generator().manual_seed(seed)
    ranks = rank if isinstance(rank, list) else [rank]

    def draw(*shape):
        return torch.randn(shape, generator=generator) / shape[-1] ** 0.5

    layers = {}
    for i, (name, (d_in, d_out)) in enumerate(sizes.items()):
        r = ranks[i % len(ranks)]
        matrices = draw(bases, r) * r**0.5 if diagonal else draw(bases, r, r)
        layers[name] = Layer(draw(r, d_in), draw(d_out, r) * size, matrices)
    count = len(layers) if gate == "per layer" else 1
    bias = draw(count, bases)
    made = {
        "constant": lambda: Gate(bias, rule=rule),
        "projected": lambda: Gate(
            bias, 3 * draw(1, bases, 5), draw(5, z_width), draw(z_width), rule
        ),
    }.get(gate, lambda: Gate(bias, 3 * draw(count, bases, z_width), rule=rule))()
    return Look(layers, made, activation, **fields)


def sizes_of(linears, sets=("attention",)):
    return {n: (linears[n].in_features, linears[n].out_features) for n in select(linears, sets)}


def literal_update(look, name, x, z, strength=1.0, override=0.0, sliders=None):
    """One row at a time, in fp64, sharing no code with the pack.

    `strength` may be a list with one for each row, or a function from their count to such a list.
    """
    gate, (down, up, bases) = look.gate, (t.double() for t in look.layers[name])
    g = list(look.layers).index(name) if len(gate.bias) > 1 else 0
    w = torch.tensor(sliders or [1.0] * len(bases)).double()
    v = w.abs() / w.abs().sum()
    strength = strength(len(x)) if callable(strength) else strength
    strengths = strength if isinstance(strength, list) else [strength] * len(x)
    rows = []
    for x_row, u, scale in zip(x.cpu().double(), z.cpu().double(), strengths, strict=True):
        if gate.projection is not None:
            u = gate.projection.double() @ (u - gate.center)
        logits = gate.bias[g] + (0 if gate.weight is None else gate.weight[g].double() @ u)
        if gate.rule == "softmax":
            alpha = (1 - override) * torch.softmax(logits + w.abs().log(), 0) + override * v
            gain = (w * ((1 - override) * torch.softmax(logits, 0) + override * v)).sum()
        else:
            alpha, gain = w * ((1 - override) * torch.sigmoid(logits) + override), 1
        m = sum(a * (s if s.ndim == 2 else s.diag()) for a, s in zip(alpha, bases, strict=True))
        h = x_row @ down.T @ m.T
        h = h * h.sigmoid() if look.activation == "silu" else h
        rows.append(scale * gain * h @ up.T)
    return torch.stack(rows).to(x)


@contextmanager
def literally(look, linears, z_of, **controls):
    """Adds `literal_update` by hooks. `z_of(name, x)` gives z for each row of x.

    An adapter stands for its only look.
    """
    (look,) = getattr(look, "looks", [look])

    def hook(name):
        return lambda _, args, y: (
            y + literal_update(look, name, args[0], z_of(name, args[0]), **controls)
        )

    handles = [linears[name].register_forward_hook(hook(name)) for name in look.layers]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def write_lora(path, sizes, rank=4, seed=0, alpha=2.0, extra=None, dtype=torch.float32):
    """In kohya's naming, on ComfyUI's block names."""
    tensors = dict(extra or {})
    for name, layer in random_look(sizes, rank=rank, seed=seed).layers.items():
        stem = "lora_unet_" + name.replace(".", "_")
        tensors[f"{stem}.lora_down.weight"] = layer.down.to(dtype)
        tensors[f"{stem}.lora_up.weight"] = layer.up.to(dtype)
        tensors[f"{stem}.alpha"] = torch.tensor(alpha)
    save_file(tensors, path)
    return path.name


def assert_same_effect(actual, expected, base, tolerance=2e-3):
    """Relative to what the adapter changes, so that a missing update can't pass."""
    effect = (expected - base).float().norm()
    assert effect > 1e-3 * base.float().norm()
    assert (actual - expected).float().norm() < tolerance * effect

"""A run starts exactly as the look that it is given, and can change all of it."""

from dataclasses import replace

import pytest
import torch

from sba_core.adapter import Adapter, Gate, Layer, Look, weight_shape
from sba_core.controls import Controls
from sba_core.errors import SBAError
from sba_core.sampling.stack import Stack
from sba_core.sdxl import select
from sba_core.training.start import new_layer
from tests.trainers import random_examples, stepped, trainer_for

Z_WIDTH = 1536
CONVOLUTIONS = ["input_blocks.1.0.in_layers.2", "input_blocks.2.0.op"]  # the second has a stride


@pytest.fixture(scope="module")
def examples(host, tmp_path_factory):
    return random_examples(host, tmp_path_factory.mktemp("cache"))


def random_look(denoiser, kind):
    """On some linear layers and convolutions, at three ranks."""
    names = select(denoiser.linears, ["attention"])[::9] + CONVOLUTIONS
    count = 1 if kind == "lora" else 3
    layers = {}
    for i, name in enumerate(names):
        d_out, *d_in = weight_shape(denoiser.linears[name])
        rank = (1, 3, 5)[i % 3]
        shape = (count, rank) if kind in ("lora", "mix") else (count, rank, rank)
        down, up = 0.1 * torch.randn(rank, *d_in), 0.1 * torch.randn(d_out, rank)
        layers[name] = Layer(down, up, torch.randn(shape))

    gates = len(names) if kind == "author" else 1
    bias, raw = torch.randn(gates, count), 0.03 * torch.randn(gates, count, Z_WIDTH)
    projection = 0.03 * torch.randn(6, Z_WIDTH), torch.randn(Z_WIDTH)
    gate = {
        "lora": Gate(bias),
        "mix": Gate(bias, raw, rule="independent"),
        "folders": Gate(bias, raw),
        "author": Gate(bias, raw),
        "trained": Gate(bias, torch.randn(1, count, 6), *projection),
    }[kind]
    activation = "none" if kind in ("lora", "mix") else "silu"
    return Look(layers, gate, activation, name="old", words="zorb")


def first_loss(trainer, look):
    """Of the trainer's first batch, through the sampling path."""
    batch, denoiser = trainer.batches[0], trainer.denoiser
    terms = Controls().terms(Adapter((look,)))
    stack = Stack(terms, denoiser.linears, denoiser.device, denoiser.dtype)
    with torch.no_grad(), stack.adapted(denoiser.z(batch.timesteps, batch.pooled)):
        return float(batch.errors(denoiser).mean())


@pytest.mark.parametrize("kind", ["trained", "author", "folders", "mix"])
def test_a_look_is_taken_bit_for_bit_and_trained_on(examples, denoiser, kind):
    look = random_look(denoiser, kind)
    trainer = trainer_for(examples, denoiser, look, shared_bases=True, batch_size=2)
    torch.testing.assert_close(trainer.look().tensors(), look.tensors(), rtol=0, atol=0)
    assert trainer.step() == pytest.approx(first_loss(trainer, look), rel=1e-5)

    after = trainer.look()
    assert (after.name, after.words, after.gate.rule) == ("old", "zorb", look.gate.rule)
    for name, layer in look.layers.items():
        for old, new in zip(layer, after.layers[name], strict=True):
            assert old.shape == new.shape and not torch.equal(old, new)
    fitted_to_words = kind in ("folders", "mix")
    assert torch.equal(after.gate.weight, look.gate.weight) == fitted_to_words


@pytest.mark.parametrize(
    "changes",
    [{}, {"activation": "none", "bases": 1}, {"shared_bases": True}, {"gate": "frequency"}],
    ids=str,
)
def test_a_lora_gets_bases_and_a_gate_and_does_what_it_did(examples, denoiser, changes):
    lora = random_look(denoiser, "lora")
    trainer = trainer_for(examples, denoiser, lora, **changes)
    assert trainer.step() == pytest.approx(first_loss(trainer, lora), rel=1e-5)
    look = stepped(trainer, 2).look()
    assert list(look.layers) == list(lora.layers) and look.words == "zorb"
    assert look.num_bases == trainer.settings.bases
    if look.num_bases > 1:
        bases = look.layers[CONVOLUTIONS[0]].bases
        assert not torch.equal(bases[0], bases[1])


def test_a_look_that_cannot_be_trained_here_is_refused(examples, denoiser):
    look = random_look(denoiser, "trained")
    with pytest.raises(SBAError, match="old has no layer"):
        trainer_for(examples, denoiser, replace(look, layers={}))
    with pytest.raises(SBAError, match="old was made for another model"):
        trainer_for(examples, denoiser, replace(look, layers={"x": look.layers[CONVOLUTIONS[0]]}))


def test_new_bases_are_orthogonal_and_distinct_and_an_even_mix_keeps_its_size():
    bases = new_layer(torch.nn.Linear(3, 3), 16, 4, torch.Generator().manual_seed(0)).bases
    torch.testing.assert_close(bases @ bases.mT, torch.eye(16).expand(4, -1, -1))
    assert torch.equal(bases[0], torch.eye(16)) and len(bases.unique(dim=0)) == 4
    assert torch.linalg.svdvals(bases.mean(0)).min() > 0.7

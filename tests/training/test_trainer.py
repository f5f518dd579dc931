import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig

from sba_core.demo.host import DemoHost
from sba_core.errors import SBAError
from sba_core.integrations.diffusers_unet import unet_linears
from sba_core.training.loss_scale import FIRST_SCALE, GROWTH_INTERVAL, LossScale
from sba_core.training.rates import rate_at
from sba_core.training.trainer import MAX_BAD_STEPS
from tests.trainers import random_examples, stepped, trainer_for


@pytest.fixture(scope="module")
def examples(host, tmp_path_factory):
    return random_examples(host, tmp_path_factory.mktemp("cache"))


def in_precision(dtype):
    return DemoHost(torch.device("cpu")).denoiser(dtype)


def size_of(look):
    return sum(tensor.numel() for tensor in look.tensors())


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_restored_trainer_goes_on_bit_for_bit(examples, denoiser, optimizer):
    first = stepped(trainer_for(examples, denoiser, optimizer=optimizer, steps=10), 2)
    second = trainer_for(examples, denoiser, optimizer=optimizer, steps=10)
    second.restore(first.state())
    assert stepped(second, 3).losses == stepped(first, 3).losses
    torch.testing.assert_close(second.state(), first.state(), rtol=0, atol=0)


def test_a_damaged_state_is_refused_and_changes_nothing(examples, denoiser):
    state = stepped(trainer_for(examples, denoiser), 2).state()
    trainer = trainer_for(examples, denoiser)
    before = trainer.parameters.values.clone()
    for name, tensor in state.items():
        rest = {key: value for key, value in state.items() if key != name}
        for damaged in (0 * tensor, tensor + math.inf, tensor[None], tensor.long(), None):
            with pytest.raises(ValueError):
                trainer.restore(rest if damaged is None else rest | {name: damaged})
    assert torch.equal(trainer.parameters.values, before) and not trainer.losses


def test_each_step_takes_the_schedules_rate(examples, denoiser, monkeypatch):
    trainer, rates = trainer_for(examples, denoiser, lr=0.01, steps=4, warmup=0.5), []
    monkeypatch.setattr(trainer.optimizer, "step", lambda _, lr, muon: rates.append(lr))
    stepped(trainer, 4)
    assert rates == pytest.approx([0.01 * rate_at(step, trainer.settings) for step in range(4)])
    assert len(set(rates)) > 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_gives_the_gradient_of_fp32_for_a_trained_look(examples, denoiser, dtype):
    look = stepped(trainer_for(examples, denoiser, lr=0.02), 3).look()
    exact = stepped(trainer_for(examples, denoiser, look), 1)
    half = stepped(trainer_for(examples, in_precision(dtype), look), 1)
    assert half.losses == pytest.approx(exact.losses, rel=0.02)
    gradients = [t.parameters.split(t.optimizer.momentum) for t in (half, exact)]
    for ours, theirs in zip(*gradients, strict=True):
        assert F.cosine_similarity(ours.flatten(), theirs.flatten(), 0, 1e-30) > 0.95
    assert 0.9 < half.optimizer.momentum.norm() / exact.optimizer.momentum.norm() < 1.1


def test_an_overflow_in_fp16_skips_the_step_and_halves_the_scale_until_it_fits(examples):
    trainer = trainer_for(examples, in_precision(torch.float16), steps=100)
    trainer.loss_scale.value = 2.0**26
    before = trainer.parameters.values.clone()
    while math.isnan(trainer.step()):
        assert torch.equal(trainer.parameters.values, before)
    skipped = len(trainer.losses) - 1
    assert skipped > 1 and trainer.loss_scale.value == 2.0 ** (26 - skipped)
    assert not torch.equal(trainer.parameters.values, before)
    with pytest.raises(SBAError, match=f"{skipped} of {skipped + 1} steps"):
        trainer.check_finite()


def test_the_loss_scale_grows_again_and_only_fp16_has_one():
    half, other = LossScale(torch.float16), LossScale(torch.bfloat16)
    for scale in (half, other):
        scale.restore(1)
        for step in range(1, GROWTH_INTERVAL + 1):
            scale.update(step, finite=True)
    other.restore(64)
    assert (half.value, other.value) == (2 * FIRST_SCALE, 1)


def test_a_streak_of_steps_that_are_not_finite_ends_the_run(examples, denoiser):
    trainer = trainer_for(examples, denoiser, steps=100)
    trainer.losses += [math.nan] * (MAX_BAD_STEPS - 2)
    trainer.denoiser = replace(denoiser, predict=lambda *x: denoiser.predict(*x) * math.nan)
    assert math.isnan(trainer.step())
    with pytest.raises(SBAError, match="in a row"):
        trainer.step()


def test_a_rate_of_one_is_reported_as_diverged_and_the_default_is_not(examples, denoiser):
    assert stepped(trainer_for(examples, denoiser), 4).divergence() is None
    assert "diverged" in stepped(trainer_for(examples, denoiser, lr=1), 4).divergence()


def test_adaptive_rank_spends_the_same_budget_unevenly(examples, denoiser):
    even = size_of(trainer_for(examples, denoiser, rank=4, adaptive_rank=False).look())
    look = stepped(trainer_for(examples, denoiser, rank=4), 6).look()
    assert 0.99 * even < size_of(look) <= even
    ranks = [layer.rank for layer in look.layers.values()]
    assert min(ranks) < 4 < max(ranks)


@pytest.mark.parametrize("lowered", [3, 4])
def test_adaptive_rank_still_prunes_when_steps_is_lowered(examples, denoiser, lowered):
    long = stepped(trainer_for(examples, denoiser, steps=1000), 3)
    short = trainer_for(examples, denoiser, steps=lowered)
    short.restore(long.state())
    even = size_of(trainer_for(examples, denoiser, adaptive_rank=False).look())
    assert size_of(stepped(short, lowered - 3).look()) <= even < size_of(long.look())


def test_one_basis_without_activation_trains_as_pefts_lora_does(examples, denoiser):
    """The quality benchmark's peer is this trainer with these settings."""
    lora = {"bases": 1, "activation": "none", "adaptive_rank": False, "optimizer": "adamw"}
    ours = trainer_for(examples, denoiser, lr=0.01, warmup=0, decay="none", **lora)

    theirs = in_precision(torch.float32)
    targets = ["to_q", "to_k", "to_v", "to_out.0", "proj_in", "proj_out"]
    theirs.unet.add_adapter(LoraConfig(r=2, lora_alpha=2, target_modules=targets))
    linears = unet_linears(theirs.unet)
    for name, layer in ours.look().layers.items():
        linears[name].lora_A["default"].weight.data = layer.down
    trained = [parameter for parameter in theirs.unet.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 0.01, (0.9, 0.99), weight_decay=0)
    for step in range(6):
        loss = ours.batches[step].errors(theirs).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert ours.step() == pytest.approx(loss.item(), rel=1e-3)

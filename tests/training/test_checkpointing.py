from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sba_core.errors import SBAError
from sba_core.training import trainer as trainer_module
from sba_core.training.checkpointing import (
    GIB,
    HEADROOM,
    STATE_COPIES,
    Activations,
    blocks_to_checkpoint,
)
from tests.trainers import random_examples, stepped, trainer_for

# Ten blocks of 1 GiB, each 1/8 GiB when checkpointed, and 1 GiB outside them.
TEN = Activations(GIB, dict.fromkeys(range(10), GIB), dict.fromkeys(range(10), GIB / 8))


def kept_bytes(trainer):
    """What a real step keeps for its backward pass, apart from the model's weights."""
    weights = {p.untyped_storage().data_ptr() for p in trainer.denoiser.unet.parameters()}
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        trainer.step()
    return sum(size for address, size in sizes.items() if address not in weights)


def test_checkpointing_keeps_far_less_and_gives_the_same_steps(host, denoiser, tmp_path):
    examples = random_examples(host, tmp_path, side=16)
    targets = "attention+feed_forward+time"
    on = trainer_for(examples, denoiser, checkpointing="on", targets=targets)
    off = trainer_for(examples, denoiser, checkpointing="off", targets=targets)
    assert kept_bytes(on) < kept_bytes(off) / 3
    torch.testing.assert_close(stepped(on, 2).look().tensors(), stepped(off, 2).look().tensors())


@pytest.mark.parametrize("math_backend", [False, True])
def test_the_estimate_holds_at_a_larger_size(host, denoiser, tmp_path, monkeypatch, math_backend):
    estimates = []

    def record(activations, *_):
        estimates.append(activations.peak([]))
        return []

    monkeypatch.setattr(trainer_module, "blocks_to_checkpoint", record)
    examples = random_examples(host, tmp_path, side=80, count=1)
    monkeypatch.setattr(trainer_module, "CHECK_BATCHES", 1)
    with sdpa_kernel(SDPBackend.MATH) if math_backend else nullcontext():
        kept = kept_bytes(trainer_for(examples, denoiser))
    assert estimates[0] == pytest.approx(kept, rel=0.05)


def test_auto_checkpoints_no_more_than_the_budget_demands():
    def count(budget, look_bytes=0):
        return len(blocks_to_checkpoint(TEN, "auto", look_bytes, HEADROOM + 3 * budget * GIB))

    assert [count(budget) for budget in (11, 10.5, 7, 1)] == [0, 2, 6, 10]
    assert count(11, look_bytes=12 * GIB / STATE_COPIES) == count(7)


def test_auto_reaches_the_trainer_and_a_run_that_cannot_fit_is_refused(
    host, denoiser, tmp_path, monkeypatch
):
    examples = random_examples(host, tmp_path, side=16)

    def with_free(free):
        monkeypatch.setattr(trainer_module, "free_memory", lambda _: free)
        return trainer_for(examples, denoiser)

    assert not with_free(HEADROOM + GIB).blocks
    assert 0 < len(with_free(HEADROOM + 10 * 2**20).blocks) < len(denoiser.blocks)
    with pytest.raises(SBAError, match="needs about"):
        with_free(2**20)


def test_the_refusal_gives_the_estimate_and_a_way_out():
    with pytest.raises(SBAError, match=r"11\.0 GiB .* 8\.0 GiB are free.*checkpointing to auto"):
        blocks_to_checkpoint(TEN, "off", 0, 8 * GIB)
    assert len(blocks_to_checkpoint(TEN, "auto", 0, 8 * GIB)) == 10
    with pytest.raises(SBAError, match=r"optimiser 6\.0 GiB\. Lower"):
        blocks_to_checkpoint(TEN, "auto", GIB, 8 * GIB)

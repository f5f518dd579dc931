"""Training really learns, and leaves a gate that means something."""

import pytest
import torch

from sba_core.data.examples import from_tensors
from sba_core.formula import shares
from sba_core.gates.study import TIMESTEPS, logits_over, movement, z_grid
from sba_core.training.trainer import sparsity_penalty
from tests.trainers import random_examples, stepped, trainer_for

UNSEEN = ["a lighthouse at dusk, oil on canvas", "zebra", "blurry, low quality " * 5]
LORA = {"bases": 1, "activation": "none", "adaptive_rank": False}


@pytest.fixture(scope="module")
def examples(host, tmp_path_factory):
    return random_examples(host, tmp_path_factory.mktemp("cache"), side=16, count=12)


def used_shares(trainer):
    """`[timesteps, captions, K]`, from early steps to late."""
    return shares(logits_over(trainer.look().gate, trainer.grid), "softmax")[0]


def test_the_defaults_learn_a_new_style_faster_than_adamw_and_move_the_gate(examples, denoiser):
    ours = stepped(trainer_for(examples, denoiser, steps=40, rank=4), 40)
    peer = trainer_for(examples, denoiser, steps=40, rank=4, optimizer="adamw", lr=0.008, **LORA)
    stepped(peer, 40)
    assert ours.checking_loss() < ours.starting_loss / 2
    assert ours.checking_loss() < peer.checking_loss()
    assert movement(ours.look().gate, ours.grid).timestep > 0.1


def test_one_caption_leaves_the_gate_sane_on_unseen_prompts(host, examples, denoiser):
    latents = [examples.cache.latent(example.latent) for example in examples.train]
    alike = from_tensors([(x, *host.encode_text("a drawing")) for x in latents], examples.cache)
    trainer = stepped(trainer_for(alike, denoiser, steps=20), 20)
    pooled = torch.stack([host.encode_text(prompt)[1] for prompt in UNSEEN])
    gate = trainer.look().gate
    unseen = logits_over(gate, z_grid(denoiser.embed_time(TIMESTEPS), pooled))
    assert unseen.abs().max() < 1.5 * logits_over(gate, trainer.grid).abs().max()


@pytest.mark.gpu
def test_cuda_graphs_give_the_eager_steps_over_several_buckets(host, tmp_path, caplog):
    examples = random_examples(host, tmp_path)
    examples.train += random_examples(host, tmp_path, side=16).train
    denoiser = type(host)(torch.device("cuda")).denoiser(torch.float32)
    losses = []
    for graphs in (True, False):
        trainer = trainer_for(examples, denoiser, steps=20, checkpointing="on", cuda_graphs=graphs)
        losses.append(stepped(trainer, 20).losses)
        trainer.close()
    assert "without CUDA graphs" not in caplog.text
    assert losses[0] == pytest.approx(losses[1], rel=1e-2)


def test_the_authors_form_has_a_gate_for_each_layer_on_raw_z(examples, denoiser):
    gate = stepped(trainer_for(examples, denoiser, gate="author"), 3).look().gate
    assert (gate.weight.shape, gate.projection) == ((70, 4, 1536), None)
    assert not torch.equal(gate.weight[0], gate.weight[1])


def test_sparsity_makes_each_call_use_few_bases_and_keeps_all_in_use(examples, denoiser):
    quick = {"steps": 20, "decay": "none", "gate_lr": 10}
    free = used_shares(stepped(trainer_for(examples, denoiser, **quick), 20))
    sparse = used_shares(stepped(trainer_for(examples, denoiser, sparsity=0.1, **quick), 20))
    assert sparse.amax(-1).mean() > free.amax(-1).mean() + 0.1
    assert sparse.mean((0, 1)).min() > 0.1
    each_its_own = 99 * torch.eye(4)[None]
    assert sparsity_penalty(each_its_own) < sparsity_penalty(each_its_own[:, [0, 0, 0, 0]])


def test_the_frequency_gate_lines_the_bases_up_from_coarse_to_fine(examples, denoiser):
    leaders = used_shares(trainer_for(examples, denoiser, gate="frequency"))[:, 0].argmax(1)
    assert leaders.tolist() == sorted(leaders.tolist()) and len(leaders.unique()) == 4


def test_shared_bases_are_one_trained_set_at_the_rank_asked_for(examples, denoiser):
    look = stepped(trainer_for(examples, denoiser, shared_bases=True), 3).look()
    (bases,) = torch.stack([layer.bases for layer in look.layers.values()]).unique(dim=0)
    assert bases.shape == (4, 2, 2) and not torch.equal(bases[0], torch.eye(2))

"""On weights that somebody else pretrained."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sba_core.adapter import Adapter, linears_of
from sba_core.file_format import load_adapter, save_adapter
from sba_core.integrations.transformers import FAMILY, adapted, fresh_look, prompt_z
from sba_core.training.optimizer import Optimizer
from sba_core.training.parameters import Parameters
from tests.adapters import random_adapter

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)


@pytest.fixture(scope="module")
def prompts():
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    return tokenizer(
        ["The capital of France is", "Once upon a time, far away, there"],
        padding=True,
        return_tensors="pt",
    )


@pytest.mark.parametrize("beams", [1, 2])
def test_generation_is_the_same_with_the_kv_cache_and_for_a_row_alone(model, prompts, beams):
    z = prompt_z(model, prompts.input_ids, prompts.attention_mask)
    sizes = {
        n: (layer.down.shape[1], len(layer.up)) for n, layer in fresh_look(model, z).layers.items()
    }
    adapter = random_adapter(sizes, z.shape[1], family=FAMILY, size=0.3)
    adapter.looks[0].gate.weight.mul_(20)  # so that the two prompts get other shares
    options = {"max_new_tokens": 5, "do_sample": False, "num_beams": beams}
    with adapted(model, adapter, z):
        cached, uncached = (
            model.generate(**prompts, **options, use_cache=c) for c in (True, False)
        )
    with adapted(model, adapter, z[1:]):
        alone = model.generate(**{k: v[1:] for k, v in prompts.items()}, **options)
    assert torch.equal(cached, uncached) and torch.equal(cached[1:], alone)
    assert not torch.equal(cached, model.generate(**prompts, **options))


def test_it_learns_through_the_same_file_and_no_later_token_leaks(model, prompts, tmp_path):
    ids = torch.cat([prompts.input_ids, torch.randint(100, 9000, (2, 4))], 1)
    mask = torch.nn.functional.pad(prompts.attention_mask, (0, 4))
    labels, z = (
        ids.where(torch.arange(ids.shape[1]) >= ids.shape[1] - 4, -100),
        prompt_z(model, ids, mask),
    )
    parameters = Parameters(fresh_look(model, z), model.device)
    optimizer = Optimizer(parameters)
    for _ in range(8):
        with parameters.adapted(linears_of(model), z, model.dtype):
            loss = model(ids, labels=labels).loss
        optimizer.step(*torch.autograd.grad(loss, parameters.values), lr=1e-2)
    save_adapter(Adapter((parameters.look(),), FAMILY), tmp_path / "a.safetensors")
    adapter, other, outputs = load_adapter(tmp_path / "a.safetensors"), ids.clone(), []
    other[:, -1] += 1
    for tokens in (ids, other):
        with torch.no_grad(), adapted(model, adapter, prompt_z(model, tokens, mask)):
            outputs.append(model(tokens, labels=labels))
    assert outputs[0].loss < model(ids, labels=labels).loss / 2
    assert torch.equal(outputs[0].logits[:, :-1], outputs[1].logits[:, :-1])

"""On weights that somebody else pretrained."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.language import MODEL
from sba_core.adapter import linears_of
from sba_core.file_format import load_adapter, save_adapter
from sba_core.integrations.transformers import adapted, fresh_look, prompt_z
from sba_core.training.parameters import Parameters
from tests.adapters import random_adapter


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
    adapter = random_adapter(sizes, z.shape[1], family="causal_lm", size=0.3)
    adapter = replace(adapter, gate=replace(adapter.gate, weight=20 * adapter.gate.weight))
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
    optimizer = torch.optim.Adam([parameters.weights, parameters.gate], 1e-2)
    for _ in range(8):
        with parameters.attached(linears_of(model), z, torch.zeros(2, 1), model.dtype):
            model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    save_adapter(parameters.adapter(), tmp_path / "a.safetensors")
    adapter, other, outputs = load_adapter(tmp_path / "a.safetensors"), ids.clone(), []
    other[:, -1] += 1
    for tokens in (ids, other):
        with torch.no_grad(), adapted(model, adapter, prompt_z(model, tokens, mask)):
            outputs.append(model(tokens, labels=labels))
    assert outputs[0].loss < model(ids, labels=labels).loss / 2
    assert torch.equal(outputs[0].logits[:, :-1], outputs[1].logits[:, :-1])

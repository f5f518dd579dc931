"""SBA against PEFT's LoRA on a pretrained language model: `python -m benchmarks.language`.

The text is Python's own language reference, as the standard library ships it. Finished runs are
kept under --out, so the command goes on where it stopped.
"""

import argparse
import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from sba_core.adapter import linears_of
from sba_core.integrations.transformers import TARGETS, fresh_look, prompt_z
from sba_core.training import adaptive_rank
from sba_core.training.optimizer import Optimizer
from sba_core.training.parameters import Parameters
from sba_core.training.rates import full_rate, rate_at
from sba_core.training.settings import Settings

from .measuring import print_table
from .quality_trials import with_spread

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTH = 576
PROMPT, LENGTH = 12, 48  # tokens
SEEDS = 3

DEFAULT = Settings(steps=60, rank=4, batch_size=2)
HALF = replace(DEFAULT, steps=30)
HALF_RATE = full_rate(HALF, WIDTH, HALF.rank)
LORA: dict[str, Any] = {"bases": 1, "activation": "none", "adaptive_rank": False}
# Its rate is the best of 0.002, 0.004 and 0.008.
PEER = replace(DEFAULT, optimizer="adamw", lr=0.004, decay="cosine", **LORA)
ROWS = {  # settings, and how many seeds
    "No adapter": (replace(DEFAULT, steps=0), 1),
    "PEFT LoRA, AdamW": (PEER, SEEDS),
    "SBA, half the steps": (HALF, SEEDS),
    "The same at twice its rate": (replace(HALF, lr=HALF_RATE * 2), 1),
    "The same at four times its rate": (replace(HALF, lr=HALF_RATE * 4), 1),
    "SBA": (DEFAULT, SEEDS),
    "LoRA, Muon, half the steps": (replace(HALF, **LORA), SEEDS),
}


@cache
def passages() -> tuple[Tensor, Tensor]:
    """Training and held-out windows `[n, LENGTH]`, from different halves of the text."""
    paragraphs: dict[str, None] = {}  # The topics repeat each other.
    for text in topics.values():
        for paragraph in text.split("\n\n"):
            paragraphs[" ".join(paragraph.split())] = None
    ids = AutoTokenizer.from_pretrained(MODEL)("\n".join(paragraphs), verbose=False).input_ids
    windows = torch.tensor(ids[: len(ids) // LENGTH * LENGTH]).view(-1, LENGTH)
    train, test = windows.tensor_split(2)
    return train, test[:: len(test) // 40][:40]


def loss_of(model: Any, ids: Tensor) -> Tensor:
    """The cross-entropy of the tokens after the prompt."""
    logits = model(ids[:, :-1], logits_to_keep=LENGTH - PROMPT, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, PROMPT:].flatten())


def with_sba(model: Any, batches: Tensor, settings: Settings) -> float:
    """The held-out loss after training with the pack's optimiser, rates and adaptive rank."""
    train, test = passages()
    rank = adaptive_rank.starting_rank(settings)
    z = prompt_z(model, train[:, :PROMPT])
    start = fresh_look(model, z, rank, settings.bases, settings.seed)
    parameters = Parameters(replace(start, activation=settings.activation), model.device)
    optimizer = Optimizer(parameters, settings.gate_lr)

    def adapted_loss(ids: Tensor) -> Tensor:
        with parameters.adapted(linears_of(model), prompt_z(model, ids[:, :PROMPT]), model.dtype):
            return loss_of(model, ids)

    lr = full_rate(settings, WIDTH, settings.rank)
    for step, ids in enumerate(batches):
        (gradient,) = torch.autograd.grad(adapted_loss(ids), parameters.values)
        gradient /= max(1, gradient.norm() / settings.clip_norm)
        optimizer.step(gradient, lr * rate_at(step, settings))
        if settings.adaptive_rank:
            adaptive_rank.prune(optimizer, adaptive_rank.rounds_due(step + 1, settings.steps))
    with torch.no_grad():
        return float(adapted_loss(test))


def with_peft(model: Any, batches: Tensor, settings: Settings) -> float:
    """The held-out loss after training PEFT's LoRA with torch's AdamW, on the same schedule."""
    rank = settings.rank
    get_peft_model(model, LoraConfig(r=rank, lora_alpha=rank, target_modules=list(TARGETS)))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, betas=(0.9, 0.99), weight_decay=0)
    for step, ids in enumerate(batches):
        loss_of(model, ids).backward()
        torch.nn.utils.clip_grad_norm_(trained, settings.clip_norm)
        optimizer.param_groups[0]["lr"] = settings.lr * rate_at(step, settings)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return float(loss_of(model, passages()[1]))


def held_out_loss(record: Path, settings: Settings) -> float:
    if not record.exists():
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        train = passages()[0]
        torch.manual_seed(settings.seed)
        order = torch.randperm(len(train))[: settings.steps * settings.batch_size]
        batches = train[order.view(settings.steps, settings.batch_size)]
        method = with_peft if settings.optimizer == "adamw" else with_sba
        loss = method(model.requires_grad_(False), batches, settings)
        record.write_text(json.dumps(loss), encoding="utf-8")
    return json.loads(record.read_bytes())


def row(name: str, out: Path) -> list[object]:
    settings, seeds = ROWS[name]
    losses = []
    for seed in range(seeds):
        losses.append(held_out_loss(out / f"{name} {seed}.json", replace(settings, seed=seed)))
    rate = full_rate(settings, WIDTH, settings.rank)
    return [name, settings.steps, f"{rate:.2g}", with_spread(losses, 3), f"{losses[0]:.3f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output/language"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    header = "Method", "Steps", "Rate", "Held-out loss", "First seed"
    print_table(header, (row(name, args.out) for name in ROWS))

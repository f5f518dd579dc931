"""SBA against PEFT's LoRA on a pretrained language model: `python -m benchmarks.language`.

The text is Python's own language reference, as the standard library ships it. The model knows much
of that, so a second task turns its vowels round. Finished runs are kept under --out, so the command
goes on where it stopped.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from sba_core.adapter import linears_of
from sba_core.integrations.transformers import TARGETS, fresh_look, prompt_z
from sba_core.training import adaptive_rank
from sba_core.training.optimizer import Optimizer
from sba_core.training.parameters import Parameters
from sba_core.training.rates import full_rate, rate_at
from sba_core.training.settings import Settings

from .measuring import best_rate, print_table
from .quality_trials import LORA, changes, recorded, with_spread

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, LENGTH = 12, 48  # tokens
SEEDS = 3
TEXTS = {"plain": {}, "turned": str.maketrans("aeiou", "eioua")}

HALF = Settings(steps=100, rank=4, batch_size=2)
PEER = replace(HALF, optimizer="adamw", lr=0.004, decay="cosine", **LORA)


@cache
def passages(model_name: str, text_name: str) -> tuple[Tensor, Tensor]:
    """Training and held-out windows `[n, LENGTH]`, from different halves of the text."""
    paragraphs: dict[str, None] = {}  # The topics repeat each other.
    for text in topics.values():
        for paragraph in text.split("\n\n"):
            paragraphs[" ".join(paragraph.split())] = None
    whole = "\n".join(paragraphs).translate(TEXTS[text_name])
    ids = AutoTokenizer.from_pretrained(model_name)(whole, verbose=False).input_ids
    windows = torch.tensor(ids[: len(ids) // LENGTH * LENGTH]).view(-1, LENGTH)
    train, test = windows.tensor_split(2)
    return train, test[:: len(test) // 40][:40]


def loss_of(model: Any, ids: Tensor) -> Tensor:
    """The cross-entropy of the tokens after the prompt."""
    logits = model(ids[:, :-1], logits_to_keep=LENGTH - PROMPT, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, PROMPT:].flatten())


def with_sba(model: Any, batches: Tensor, test: Tensor, settings: Settings) -> float:
    """The held-out loss after training with the pack's optimiser, rates and adaptive rank."""
    rank = adaptive_rank.starting_rank(settings)
    z = prompt_z(model, batches.flatten(0, 1)[:, :PROMPT])
    start = fresh_look(model, z, rank, settings.bases, settings.seed)
    parameters = Parameters(replace(start, activation=settings.activation), model.device)
    optimizer = Optimizer(parameters, settings.gate_lr)

    def adapted_loss(ids: Tensor) -> Tensor:
        with parameters.adapted(linears_of(model), prompt_z(model, ids[:, :PROMPT]), model.dtype):
            return loss_of(model, ids)

    for step, ids in enumerate(batches):
        (gradient,) = torch.autograd.grad(adapted_loss(ids), parameters.values)
        gradient /= max(1, gradient.norm() / settings.clip_norm)
        optimizer.step(gradient, settings.lr * rate_at(step, settings))
        if settings.adaptive_rank:
            adaptive_rank.prune(optimizer, adaptive_rank.rounds_due(step + 1, settings.steps))
    with torch.no_grad():
        return float(adapted_loss(test))


def with_peft(model: Any, batches: Tensor, test: Tensor, settings: Settings) -> float:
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
        return float(loss_of(model, test))


@dataclass(frozen=True)
class Task:
    """One model and one text."""

    model_name: str
    text_name: str
    out: Path

    def loss(self, settings: Settings) -> float:
        """The held-out loss after a run."""
        folder = self.out / self.model_name.replace("/", " ") / self.text_name
        return recorded(folder / f"{changes(settings)}.json", lambda: self._train(settings))

    def at_default_rate(self, settings: Settings) -> Settings:
        width = AutoConfig.from_pretrained(self.model_name).hidden_size
        return replace(settings, lr=full_rate(settings, width, settings.rank))

    def at_best_rate(self, settings: Settings) -> Settings:
        """By the first seed, searched from the rate that `settings` has."""
        lr = best_rate(lambda lr: self.loss(replace(settings, lr=lr)), settings.lr)
        return replace(settings, lr=lr)

    def _train(self, settings: Settings) -> float:
        model = AutoModelForCausalLM.from_pretrained(self.model_name, dtype=torch.float32)
        train, test = passages(self.model_name, self.text_name)
        torch.manual_seed(settings.seed)
        order = torch.randperm(len(train))[: settings.steps * settings.batch_size]
        batches = train[order.view(settings.steps, settings.batch_size)]
        method = with_peft if settings.optimizer == "adamw" else with_sba
        return method(model.requires_grad_(False), batches, test, settings)


def methods(task: Task) -> Iterator[tuple[str, Settings]]:
    default = task.at_default_rate(HALF)
    yield "SBA, the default rate", default
    best = task.at_best_rate(default)
    yield "SBA, its best rate", best
    peer = task.at_best_rate(PEER)
    yield "PEFT's LoRA, its best rate", peer
    yield "The same, twice as long", task.at_best_rate(replace(peer, steps=2 * HALF.steps))
    yield "LoRA, Muon, SBA's best rate", replace(best, **LORA)


def rows(task: Task) -> Iterator[list[object]]:
    yield ["No adapter", "", "", f"{task.loss(replace(PEER, steps=0)):.3f}"]
    for name, settings in methods(task):
        losses = [task.loss(replace(settings, seed=seed)) for seed in range(SEEDS)]
        yield [name, settings.steps, f"{settings.lr:.2g}", with_spread(losses, 3)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output/language"))
    parser.add_argument("--model", default=MODEL)
    args = parser.parse_args()
    for text_name in TEXTS:
        header = f"Method, on the {text_name} text", "Steps", "Rate", "Held-out loss"
        print_table(header, rows(Task(args.model, text_name, args.out)))

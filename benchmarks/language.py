"""SBA against PEFT's LoRA on a pretrained language model: `python -m benchmarks.language`.

The text is Python's own language reference, as the standard library ships it.
"""

import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pydoc_data.topics import topics
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from sba_core.adapter import linears_of
from sba_core.integrations.transformers import TARGETS, fresh_look, prompt_z
from sba_core.training.parameters import Parameters

from .measuring import best_rate, print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, LENGTH, BATCH, STEPS, RANK, SEEDS = 12, 48, 2, 60, 4, 2

Attached = Callable[[Tensor], AbstractContextManager[object]]


def passages() -> tuple[Tensor, Tensor]:
    """Training and held-out windows, from different halves of the text."""
    paragraphs = dict.fromkeys(
        " ".join(p.split()) for text in topics.values() for p in text.split("\n\n")
    )
    ids = AutoTokenizer.from_pretrained(MODEL)("\n".join(paragraphs), verbose=False).input_ids
    windows = torch.tensor(ids[: len(ids) // LENGTH * LENGTH]).view(-1, LENGTH)
    train, test = windows.tensor_split(2)
    return train, test[:: len(test) // 40][:40]


def loss_of(model: Any, ids: Tensor) -> Tensor:
    """On the tokens after the prompt."""
    logits = model(ids[:, :-1], logits_to_keep=LENGTH - PROMPT, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, PROMPT:].flatten())


def with_sba(model: Any, train: Tensor, seed: int) -> tuple[list[list[Any]], Attached]:
    start = fresh_look(model, prompt_z(model, train[:, :PROMPT]), RANK, seed=seed)
    parameters, linears = Parameters(start, model.device), linears_of(model)

    def attached(ids: Tensor) -> AbstractContextManager[None]:
        z = prompt_z(model, ids[:, :PROMPT])
        return parameters.attached(linears, z, torch.zeros(len(ids), 1), model.dtype)

    return [[parameters.weights], [parameters.gate]], attached


def with_lora(model: Any, train: Tensor, seed: int) -> tuple[list[list[Any]], Attached]:
    get_peft_model(model, LoraConfig(r=RANK, lora_alpha=RANK, target_modules=list(TARGETS)))
    return [[p for p in model.parameters() if p.requires_grad]], lambda _: nullcontext()


def run(method: Callable[..., Any], lr: float, seed: int, steps: int = STEPS) -> tuple[float, int]:
    """The held-out loss, and the number of trained values."""
    train, test = passages()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    torch.manual_seed(seed)
    order = torch.randperm(len(train))[: steps * BATCH].view(steps, BATCH)
    groups, attached = method(model, train, seed)
    trained = [p for group in groups for p in group]
    rated = [
        {"params": group, "lr": lr * times} for group, times in zip(groups, (1, 3), strict=False)
    ]
    optimizer = torch.optim.AdamW(rated, betas=(0.9, 0.99), weight_decay=0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for ids in train[order]:
        with attached(ids):
            loss_of(model, ids).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad(), attached(test):
        return float(loss_of(model, test)), sum(p.numel() for p in trained)


def row(name: str, method: Callable[..., Any]) -> list[object]:
    results: dict[float, tuple[float, int]] = {}
    lr = best_rate(lambda lr: results.setdefault(lr, run(method, lr, 0))[0], 0.002)
    losses = [results[lr][0], *(run(method, lr, seed)[0] for seed in range(1, SEEDS))]
    return [
        name,
        f"{results[lr][1]:,}",
        lr,
        f"{statistics.mean(losses):.3f} ± {statistics.stdev(losses):.3f}",
    ]


if __name__ == "__main__":
    base = ["No adapter", 0, "", f"{run(with_sba, 0, 0, steps=0)[0]:.3f}"]
    methods = {f"PEFT LoRA, rank {RANK}": with_lora, f"SBA, rank {RANK}": with_sba}
    header = "Method", "Trained values", "Best rate", "Held-out loss"
    print_table(header, [base, *(row(name, method) for name, method in methods.items())])

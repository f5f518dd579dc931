"""SBA against LoRA on the demo model, through the real trainer: `python -m benchmarks.quality`.

Finished runs are kept under --out, so the command goes on where it stopped. Empty that folder
after a change to the trainer. docs/quality.md gives the method.
"""

import argparse
import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from sba_core.adapter import Adapter
from sba_core.data.pictures import to_picture
from sba_core.report.drawing import sheet
from sba_core.training.evaluation import AdaptedModel, EncodedPrompt, sample
from sba_core.training.rates import full_rate, model_width
from sba_core.training.settings import Settings

from .measuring import best_rate, print_table
from .quality_tasks import PAIR, PROMPTS, SIDE, TASKS, write_tasks
from .quality_trials import DENOISER, HOST, LORA, Trial, loss_on, with_spread

SEEDS = 3
FULL = Settings(steps=300, rank=4)
HALF = replace(FULL, steps=150)

PEER_RATES = {  # AdamW's best for a LoRA of each rank, in the order of the tasks
    4: (0.008, 0.008, 0.008, 0.008, 0.008, 0.004, 0.008, 0.008),
    8: (0.008, 0.004, 0.008, 0.004, 0.008, 0.004, 0.004, 0.008),
    16: (0.004, 0.004, 0.004, 0.004, 0.004, 0.002, 0.004, 0.004),
}
METHODS = {  # All take the default rate.
    "SBA 4, 100 steps": replace(FULL, steps=100),
    "SBA 4, 150 steps": HALF,
    "SBA 4, 300 steps": FULL,
    "LoRA 4, Muon, 150 steps": replace(HALF, **LORA),
    "LoRA 4, Muon, adaptive rank, 150 steps": replace(HALF, bases=1, activation="none"),
    "LoRA 8, Muon, 150 steps": replace(HALF, rank=8, **LORA),
}
OPTIONS = {
    "The defaults": HALF,
    "adaptive_rank off": replace(HALF, adaptive_rank=False),
    "sparsity 0.002": replace(HALF, sparsity=0.002),
    "gate frequency": replace(HALF, gate="frequency"),
    "gate author, gate_lr 5": replace(HALF, gate="author", gate_lr=5),
    "gate_lr 0": replace(HALF, gate_lr=0),
    "shared_bases": replace(HALF, shared_bases=True),
    "activation none": replace(HALF, activation="none"),
}
OPTION_TASKS = ("four_styles", "photographs")
RATE_CHECKS = ((4, 150), (32, 150), (8, 500), (8, 1000))  # ranks and steps

Row = list[object]


def seeded(trial: Trial) -> list[Trial]:
    return [trial.with_seed(seed) for seed in range(SEEDS)]


def cell(trial: Trial, part: str = "test") -> str:
    return with_spread([each.loss(part) for each in seeded(trial)])


def peer(task: Path, rank: int, lr: float = 0) -> Trial:
    """A LoRA under AdamW, at its best rate unless one is given."""
    lr = lr or PEER_RATES[rank][list(TASKS).index(task.name)]
    return Trial(task, replace(FULL, rank=rank, optimizer="adamw", lr=lr, decay="cosine", **LORA))


def contenders(task: Path) -> dict[str, Trial]:
    trials = {f"LoRA {rank}, AdamW, 300 steps": peer(task, rank) for rank in PEER_RATES}
    return trials | {name: Trial(task, settings) for name, settings in METHODS.items()}


def loss_rows(out: Path) -> Iterator[Row]:
    yield ["No adapter", "", *(f"{loss_on(out / task / 'test'):.1f}" for task in TASKS)]
    by_task = [contenders(out / task) for task in TASKS]
    for name in by_task[0]:
        cells = [cell(trials[name]) for trials in by_task]
        size = statistics.mean(trials[name].size() for trials in by_task)
        yield [name, f"{size / 1000:.0f}k", *cells]


def option_rows(out: Path) -> Iterator[Row]:
    for name, settings in OPTIONS.items():
        trials = [Trial(out / task, settings) for task in OPTION_TASKS]
        cells = [cell(trial) for trial in trials]
        figures = [each.gate_figures() for trial in trials for each in seeded(trial)]
        yield [name, *cells, *(f"{mean:.2f}" for mean in torch.tensor(figures).mean(0))]


def other_prompt_rows(out: Path) -> Iterator[Row]:
    """What the owl does to ordinary scenes, whose captions don't name it."""
    task = out / "subject"
    yield ["No adapter", f"{loss_on(task / 'others'):.1f}"]
    for name in ("LoRA 4, AdamW, 300 steps", "SBA 4, 150 steps"):
        yield [name, cell(contenders(task)[name], "others")]
    waiting = replace(Trial(task, HALF).look(), words="owl")
    yield ["The same, called by the word owl", f"{loss_on(task / 'others', waiting):.1f}"]


def pair_rows(out: Path) -> Iterator[Row]:
    """Two looks that were trained apart, on pictures that show both."""
    tasks = [out / name for name in PAIR]
    alone = [f"{loss_on(task / 'test'):.1f}" for task in tasks]
    yield ["No adapter", *alone, "", f"{loss_on(out / 'pair' / 'test'):.1f}"]
    methods = {
        "LoRA 4, AdamW, 300 steps": peer(out, 4, 0.008).settings,
        "SBA 4, 150 steps": HALF,
    }
    for name, settings in methods.items():
        trials = [Trial(task, settings) for task in tasks]
        better, together = [], []
        for seed in range(SEEDS):
            looks = [trial.with_seed(seed).look() for trial in trials]
            better.append(min(loss_on(out / "pair" / "test", look) for look in looks))
            together.append(loss_on(out / "pair" / "test", *looks))
        yield [name, *map(cell, trials), with_spread(better), with_spread(together)]


def rate_rows(out: Path) -> Iterator[Row]:
    """Finds `PEER_RATES` again, by the first seed."""

    def tuned(task: Path, rank: int) -> float:
        return best_rate(lambda lr: peer(task, rank, lr).loss(), peer(task, rank).settings.lr)

    for rank in PEER_RATES:
        yield [rank, *(tuned(out / task, rank) for task in TASKS)]


def default_rate_rows(out: Path) -> Iterator[Row]:
    """The loss at half and twice the default rate, over that at the default, by the first seed."""
    width = model_width(DENOISER.linears)
    for rank, steps in RATE_CHECKS:
        settings = Settings(steps=steps, rank=rank)
        lr = full_rate(settings, width, rank)
        cells = []
        for task in OPTION_TASKS:
            default = Trial(out / task, settings).loss()
            for factor in (0.5, 2):
                loss = Trial(out / task, replace(settings, lr=factor * lr)).loss()
                cells.append(f"{loss / default - 1:+.0%}")
        yield [rank, steps, f"{lr:.2g}", *cells]


def draw_samples(out: Path) -> None:
    """For each task, one picture from the base model and from each of five methods."""
    shown = [f"LoRA {rank}, AdamW, 300 steps" for rank in (4, 16)]
    shown += [f"SBA 4, {steps} steps" for steps in (100, 150, 300)]
    negative = EncodedPrompt("", *HOST.encode_text(""))
    pictures = []
    for task, prompt in PROMPTS.items():
        positive = EncodedPrompt(prompt, *HOST.encode_text(prompt))
        trials = contenders(out / task)
        for adapter in (None, *(Adapter((trials[name].look(),)) for name in shown)):
            model = AdaptedModel(DENOISER, adapter)
            latent = sample(model, positive, negative, SIDE, 0, HOST.guidance)
            pictures.append(to_picture(HOST.decode(latent)[0]))
    labels = ["No adapter", *shown] * len(PROMPTS)
    sheet(pictures, labels).save(out / "quality-samples.jpg", quality=90)


def main() -> None:
    task_names = [task.replace("_", " ") for task in TASKS]
    option_tasks = [task.replace("_", " ") for task in OPTION_TASKS]
    gate_columns = ["Moves with the step", "With the prompt", "Top share"]
    rate_columns = [f"{task}, {rate}" for task in option_tasks for rate in ("half", "twice")]
    tables = {
        "losses": (["Method", "Values", *task_names], loss_rows),
        "options": (["Setting", *option_tasks, *gate_columns], option_rows),
        "others": (["Method", "Other prompts"], other_prompt_rows),
        "pair": (["Method", *PAIR, "Both, by the better look", "Both, by both"], pair_rows),
        "default_rate": (["Rank", "Steps", "Rate", *rate_columns], default_rate_rows),
        "rates": (["Rank", *task_names], rate_rows),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("output/quality"))
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=[*tables, "samples"],
        default=["losses", "options", "others", "pair", "default_rate", "samples"],
    )
    args = parser.parse_args()
    write_tasks(args.out)
    for part in args.parts:
        if part == "samples":
            draw_samples(args.out)
        else:
            header, rows = tables[part]
            print_table(header, rows(args.out))


if __name__ == "__main__":
    main()

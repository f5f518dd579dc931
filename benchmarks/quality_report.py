"""The quality benchmark's tables, its plot of loss against size, and its sample sheets."""

import math
import statistics
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont

from sba_core.data.pictures import to_picture
from sba_core.demo.host import DemoHost
from sba_core.file_format import load_adapter
from sba_core.report.drawing import COLOURS, INK, PAPER, RULE, sheet
from sba_core.training.evaluation import acting, sample

from .measuring import print_table
from .quality_tasks import SIDE

DEFAULT = "SBA, default"
SHOWN = ("LoRA r", "LoRA 2r", "LoRA 4r", "SBA, the author's recipe", DEFAULT)
PROMPTS = {
    "one_style": "a red heart in the meadow",
    "four_styles": "a green star in the desert, neon",
    "photographs": "a photo of coffee",
    "subject": "an owl in the snow",
}
Runs = list[dict[str, Any]]


def mean(runs: Runs, key: str) -> float:
    return statistics.mean(run[key] for run in runs)


def with_spread(runs: Runs, key: str) -> str:
    return f"{1000 * mean(runs, key):.1f} ± {1000 * statistics.stdev(run[key] for run in runs):.1f}"


def write_report(results: dict[str, Any], out: Path, host: DemoHost) -> None:
    tasks, subject = results.values(), results["subject"]
    methods = list(subject["runs"])
    base = ["No adapter", *(f"{1000 * task['base']['test']:.1f}" for task in tasks)]
    losses = [
        [
            m,
            *(with_spread(task["runs"][m], "loss") for task in tasks),
            with_spread(subject["runs"][m], "damage"),
        ]
        for m in methods
    ]
    names = [name.replace("_", " ") for name in results]
    print_table(
        ["Method", *names, "other prompts"],
        [[*base, f"{1000 * subject['base']['others']:.1f}"], *losses],
    )

    def costs(method: str) -> list[str]:
        runs = [run for task in tasks for run in task["runs"][method]]
        moved = (statistics.mean(run["movement"][axis] for run in runs) for axis in (0, 1))
        rates = ", ".join(f"{1000 * task['runs'][method][0]['lr']:g}" for task in tasks)
        return [
            method,
            f"{mean(runs, 'parameters') / 1000:.0f}k",
            rates,
            f"{mean(runs, 'seconds'):.0f}",
            *(f"{value:.2f}" for value in (*moved, mean(runs, "top share"))),
        ]

    header = "Method", "Values", "Rates × 1000", "CPU s", "Moves with t", "With prompt", "Top share"
    print_table(header, map(costs, methods))
    for method, runs in results["four_styles"]["runs"].items():
        if "distinct" in runs[0]:
            print(f"Distinctness, {method}: {[round(run['distinct'], 2) for run in runs]}")
    plot(results).save(out / "quality.png")
    samples(results, out, host).save(out / "quality-samples.jpg", quality=90)


def plot(results: dict[str, Any]) -> Image.Image:
    """Each task's loss against the file's size, which is on a logarithmic axis."""
    page = Image.new("RGB", (2000, 620), PAPER)
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(24)
    for column, (name, task) in enumerate(results.items()):
        points = {
            m: (2 * mean(task["runs"][m], "parameters"), 1000 * mean(task["runs"][m], "loss"))
            for m in SHOWN
        }
        low, high = (pick(loss for _, loss in points.values()) for pick in (min, max))
        left = 90 + 495 * column
        places = {
            m: (left + 100 * math.log2(size / 85e3), 450 - 360 * (loss - low) / (high - low))
            for m, (size, loss) in points.items()
        }
        pen.text((left, 30), f"{name.replace('_', ' ')}: loss x 1000", INK, font)
        for y, loss in ((450, low), (90, high)):
            pen.line([(left, y), (left + 390, y)], RULE, 2)
            pen.text((left - 10, y), f"{loss:.1f}", INK, font, "rm")
        for size in (0.1, 0.2, 0.5, 1):
            pen.text((left + 100 * math.log2(size / 0.085), 490), f"{size:g}", INK, font, "mm")
        pen.text((left + 195, 525), "size in fp16, MB", INK, font, "mm")
        pen.line([places[m] for m in SHOWN[:3]], COLOURS[0], 4)
        for method, place in places.items():
            pen.circle(place, 10, COLOURS[max(0, SHOWN.index(method) - 2)])
    for k, label in enumerate(("LoRA at r, 2r and 4r", *SHOWN[3:])):
        pen.circle((500 + 380 * k, 585), 10, COLOURS[k])
        pen.text((520 + 380 * k, 585), label, INK, font, "lm")
    return page.reduce(2)


def samples(results: dict[str, Any], out: Path, host: DemoHost) -> Image.Image:
    denoiser, pictures = host.denoiser(torch.float32), []
    for name, task in results.items():
        prompts = [host.encode_text(text) for text in ("", PROMPTS[name])]
        adapters = (load_adapter(out / name / "runs" / task["runs"][m][0]["file"]) for m in SHOWN)
        for adapter in (None, *adapters):
            latent = sample(denoiser, acting(denoiser, adapter), prompts, SIDE, 0, host.guidance)
            pictures.append(to_picture(host.decode(latent)[0]))
    labels = ["base", *SHOWN[:3], "author's SBA", "default SBA"]
    return sheet(pictures, labels * len(results))

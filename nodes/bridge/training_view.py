"""A run as the Train node shows it: progress, live loss and sample pictures."""

import math
import time
from typing import Any

import comfy.model_management
import comfy.utils
from PIL import Image

from ...sba_core.training.run import Report
from . import panel

POINTS = 100


class TrainingView:
    """An `Observer`. Cancel is raised from here, between steps."""

    def __init__(self, node_id: str | None) -> None:
        self.node_id, self.sent_at = node_id, 0.0
        self.stage, self.bar = "", comfy.utils.ProgressBar(1)
        self.samples: list[Image.Image] = []
        self.state: dict[str, Any] = {
            "status": "",
            "total": 1,
            "loss": [],
            "held_out": [],
            "gate": "",
        }

    def progress(self, stage: str, done: int, total: int) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        if stage != self.stage:  # A bar holds back updates that are behind its last.
            self.stage, self.bar = stage, comfy.utils.ProgressBar(total)
        self.bar.update_absolute(done)
        self.state["status"] = f"{stage}: {done} of {total}"
        if done == total or time.monotonic() - self.sent_at > 0.25:
            self._send()

    def stepped(self, losses: list[float], total: int) -> None:
        if len(losses) % max(1, total // POINTS) == 0 or len(losses) == total:
            self.show_losses(losses, total)
        self.progress("Training", len(losses), total)

    def reported(self, report: Report) -> None:
        if report.held_out_loss is not None and math.isfinite(report.held_out_loss):
            self.state["held_out"].append([report.step, report.held_out_loss])
        if report.step:
            self.state["gate"] = report.movement.verdict
        if report.samples:
            self.samples = report.samples
        if report.samples and report.step < self.state["total"]:  # The last go out as a result.
            self.bar.update_absolute(self.bar.current, preview=("JPEG", report.samples[0], 512))
        self._send()

    def show_losses(self, losses: list[float], total: int) -> None:
        """As means over stretches of steps, since one step's loss mostly tells its timestep."""
        size = max(1, total // 40)
        stretches = {
            min(i + size, len(losses)): [x for x in losses[i : i + size] if math.isfinite(x)]
            for i in range(0, len(losses), size)
        }
        points = [[step, sum(values) / len(values)] for step, values in stretches.items() if values]
        self.state |= {"loss": points, "total": max(1, total, len(losses))}

    def _send(self) -> None:
        self.sent_at = time.monotonic()
        panel.send("sba.training", {"node": self.node_id, **self.state})

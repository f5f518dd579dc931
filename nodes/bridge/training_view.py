"""A run as the Train node shows it: its news, progress, time left, loss and samples."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import comfy.model_management
import comfy.utils
from PIL import Image

from ...sba_core.log import log
from ...sba_core.training.job import Report
from ...sba_core.training.signals import StopSignals
from . import results
from .shutdown import saving_before_exit

POINTS = 40  # in the plot of the loss
SECONDS_BETWEEN_UPDATES = 0.25
MAX_NEWS = 24  # lines
PREVIEW_SIDE = 512


class TrainingView(logging.Handler):
    """An `Observer` that also shows what the pack logs. Cancel is raised here, between steps."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.sheet: Image.Image | None = None  # the samples of the latest report
        self._news: list[str] = []
        self._activity = "Loading the model"
        self._stage = ""
        self._bar = comfy.utils.ProgressBar(1)
        self._losses: list[float] = []
        self._total = 1
        self._held_out: list[list[float]] = []
        self._verdict = ""
        self._first_step: tuple[int, float] | None = None  # its number, and when it ended
        self._shown_at = 0.0
        self._signals = StopSignals()

    @contextmanager
    def open(self) -> Iterator[None]:
        """Shows a run, up to any ending."""
        log.addHandler(self)
        try:
            with saving_before_exit(self._signals):
                self.show()
                yield
        finally:
            log.removeHandler(self)
            self._activity = "" if self._news else "Stopped before the first step."
            self.show()

    def emit(self, record: logging.LogRecord) -> None:
        line = record.getMessage()
        if line not in self._news:
            self._news = [*self._news, line][-MAX_NEWS:]
            self.show()

    def progress(self, stage: str, done: int, total: int, remark: str = "") -> None:
        if self._signals.received:
            raise comfy.model_management.InterruptProcessingException
        comfy.model_management.throw_exception_if_processing_interrupted()
        if stage != self._stage:  # A bar holds back updates that are behind its last.
            self._stage = stage
            self._bar = comfy.utils.ProgressBar(total)
        self._bar.update_absolute(done)
        self._activity = f"{stage}: {done} of {total}{remark}"
        if done == total or time.monotonic() - self._shown_at > SECONDS_BETWEEN_UPDATES:
            self.show()

    def stepped(self, losses: list[float], total: int) -> None:
        self.plot(losses, total)
        step, now = len(losses), time.monotonic()
        self._first_step = self._first_step or (step, now)
        first, began = self._first_step
        remark = ""
        if first < step < total:
            remark = f", {duration((now - began) / (step - first) * (total - step))} left"
        self.progress("Training", step, total, remark)

    def reported(self, report: Report) -> None:
        if report.held_out_loss is not None and math.isfinite(report.held_out_loss):
            self._held_out.append([report.step, report.held_out_loss])
        if report.step:
            self._verdict = report.verdict
        self.sheet = report.sheet() if report.samples else None
        if self.sheet:
            # The host goes on showing its last preview, so the last samples are one too.
            self._bar = comfy.utils.ProgressBar(1)
            self._bar.update_absolute(1, preview=("JPEG", self.sheet, PREVIEW_SIDE))
            self._stage = ""
        self.show()

    def plot(self, losses: list[float], total: int) -> None:
        self._losses = losses
        self._total = max(1, total)

    def show(self) -> dict[str, Any]:
        """Sends how things stand to the page, and returns it as a `ui` result."""
        self._shown_at = time.monotonic()
        state = {
            "status": "\n".join([*self._news, self._activity]).strip(),
            "total": self._total,
            "loss": means_over_stretches(self._losses, max(1, self._total // POINTS)),
            "held_out": list(self._held_out),
            "gate": self._verdict,
        }
        return results.training(state)


def means_over_stretches(losses: list[float], size: int) -> list[list[float]]:
    """`[last step, mean]` of each stretch, since one step's loss mostly tells its timestep."""
    points = []
    for start in range(0, len(losses), size):
        stretch = losses[start : start + size]
        finite = list(filter(math.isfinite, stretch))
        if finite:
            points.append([start + len(stretch), fmean(finite)])
    return points


def duration(seconds: float) -> str:
    """Such as `40 s`, `12 min` or `1 h 5 min`."""
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"

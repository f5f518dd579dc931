"""A run as the terminal and TensorBoard see it."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from PIL import Image
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from ..data.pictures import to_pixels
from ..errors import printable
from ..log import news
from ..training.job import Report
from ..training.signals import StopSignals

TRAINING = "Training"
RECENT_STEPS = 20  # whose mean loss the bar shows


class Console:
    """An `Observer`. With `logs`, it writes TensorBoard events and sample pictures there."""

    def __init__(self, logs: Path | None = None, silent: bool = False) -> None:
        self.logs = None if silent else logs
        self.silent = silent
        self.bars: dict[str, tqdm[Any]] = {}
        self.writer: SummaryWriter | None = None
        self.signals: StopSignals | None = None

    @contextmanager
    def open(self) -> Iterator[None]:
        """Meanwhile a signal stops the run between steps, where its state is whole.

        That begins with the first progress. While the model loads there is nothing to save.
        """
        self.signals = StopSignals()
        news.setLevel(logging.ERROR if self.silent else logging.INFO)
        try:
            with logging_redirect_tqdm():
                yield
        finally:
            self.signals.release()
            for bar in self.bars.values():
                bar.close()
            if self.writer:
                with suppress(OSError):
                    self.writer.close()

    def progress(self, stage: str, done: int, total: int) -> None:
        if stage not in self.bars:
            self.bars[stage] = tqdm(
                desc=stage, total=total, initial=done - 1, leave=stage == TRAINING,
                disable=self.silent,
            )  # fmt: skip
        self.bars[stage].update(done - self.bars[stage].n)
        if done == total:
            self.bars.pop(stage).close()
        if self.signals:
            self.signals.catch()
            if self.signals.received:
                raise KeyboardInterrupt

    def stepped(self, losses: list[float], total: int) -> None:
        self._scalar("loss/training", losses[-1], len(losses))
        recent = list(filter(math.isfinite, losses[-RECENT_STEPS:]))
        if recent and TRAINING in self.bars:
            self.bars[TRAINING].set_postfix(loss=f"{fmean(recent):.4f}", refresh=False)
        self.progress(TRAINING, len(losses), total)

    def reported(self, report: Report) -> None:
        step = report.step
        for name, movement in report.movements.items():
            gate = "gate" if len(report.movements) == 1 else f"gate of {name}"
            self._scalar(f"{gate}/movement with the timestep", movement.timestep, step)
            self._scalar(f"{gate}/movement with the prompt", movement.prompt, step)
        said = []
        if report.held_out_loss is not None:
            self._scalar("loss/held out", report.held_out_loss, step)
            said.append(f"Held-out loss {report.held_out_loss:.5f}.")
        if step:
            said.append(printable(report.verdict))
        if said:
            tqdm.write(" ".join([f"Step {step}.", *said]))
        for number, picture in enumerate(report.samples, 1):
            self._sample(number, picture, step)

    def _scalar(self, name: str, value: float, step: int) -> None:
        if self.logs:
            with self._if_writable():
                self.writer = self.writer or SummaryWriter(self.logs)
                self.writer.add_scalar(name, value, step)

    def _sample(self, number: int, picture: Image.Image, step: int) -> None:
        if self.logs and self.writer:
            with self._if_writable():
                picture.save(self.logs / f"step-{step:06}-{number}.png")
                self.writer.add_image(f"sample/{number}", to_pixels(picture)[0], step)

    @contextmanager
    def _if_writable(self) -> Iterator[None]:
        """Ends the logs where they can't be written. A run that ended then could not save."""
        try:
            yield
        except OSError as error:
            news.warning("The logs can't be written, and the run goes on without them: %s", error)
            self.logs = None

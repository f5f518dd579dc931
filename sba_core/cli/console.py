"""A run as the terminal and TensorBoard see it."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from ..data.pictures import to_pixels
from ..training.run import Report


class Console:
    """An `Observer`. With `logs`, it writes TensorBoard events and sample pictures there."""

    def __init__(self, logs: Path | None = None, silent: bool = False) -> None:
        self.logs, self.silent = None if silent else logs, silent
        self.bars: dict[str, tqdm[Any]] = {}
        self.writer: SummaryWriter | None = None
        self.stopping = False

    @contextmanager
    def open(self) -> Iterator[None]:
        """Meanwhile Ctrl-C and SIGTERM stop the run between steps, where its state is whole."""

        def ask_to_stop(*_: object) -> None:
            self.stopping = True

        previous = {s: signal.signal(s, ask_to_stop) for s in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
            for bar in self.bars.values():
                bar.close()
            if self.writer:
                self.writer.close()

    def progress(self, stage: str, done: int, total: int) -> None:
        if stage not in self.bars:
            keep = stage == "Training"
            self.bars[stage] = tqdm(
                desc=stage, total=total, initial=done - 1, leave=keep, disable=self.silent
            )
        self.bars[stage].update(done - self.bars[stage].n)
        if done == total:
            self.bars.pop(stage).close()
        if self.stopping:
            raise KeyboardInterrupt

    def stepped(self, losses: list[float], total: int) -> None:
        self._scalar("loss/training", losses[-1], len(losses))
        if bar := self.bars.get("Training"):
            bar.set_postfix(loss=f"{sum(losses[-20:]) / len(losses[-20:]):.4f}", refresh=False)
        self.progress("Training", len(losses), total)

    def reported(self, report: Report) -> None:
        step, held_out = report.step, ""
        self._scalar("gate/movement with the timestep", report.movement.timestep, step)
        self._scalar("gate/movement with the prompt", report.movement.prompt, step)
        if report.held_out_loss is not None:
            self._scalar("loss/held out", report.held_out_loss, step)
            held_out = f"Held-out loss {report.held_out_loss:.5f}. "
        if step or held_out:
            tqdm.write(f"Step {step}. {held_out}{report.movement.verdict if step else ''}")
        for i, picture in enumerate(report.samples, 1):
            assert self.logs and self.writer
            picture.save(self.logs / f"step-{step:06}-{i}.png")
            self.writer.add_image(f"sample/{i}", to_pixels(picture)[0], step)

    def _scalar(self, name: str, value: float, step: int) -> None:
        if self.logs:
            self.writer = self.writer or SummaryWriter(self.logs)
            self.writer.add_scalar(name, value, step)

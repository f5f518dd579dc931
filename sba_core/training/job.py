"""What a front end gives to a training run, and what it hears from it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from PIL import Image

from ..adapter import Adapter, Look
from ..data.cache import Cache
from ..data.dataset import Dataset
from ..data.examples import Examples
from ..gates.study import Movement
from ..log import news
from ..lora.mixing import Source
from ..report.drawing import sheet
from .host import Host
from .settings import Settings
from .trainer import Processes

IfExists = Literal["stop", "resume", "overwrite"]
Spell = Callable[[str], str]  # how a front end's messages name an option


def start_of(source: Source, is_adapter: bool) -> Adapter | Look:
    """A file's looks as a job's `start_from`."""
    for note in source.notes:
        news.warning("%s", note)
    if is_adapter:
        return Adapter(source.looks, source.family, source.metadata, source.name)
    return source.looks[0]


def as_widget(option: str) -> str:
    """A setting, `resume` or `overwrite`, as the nodes' users know it."""
    return f"if_exists at {option}" if option in ("resume", "overwrite") else option


def as_flag(option: str) -> str:
    """The same for the command's users."""
    return "--" + option.replace("_", "-")


@dataclass(frozen=True)
class Job:
    """A run to do. A `host` that is a function is called once all quick checks have passed.

    It is given a look whose host part it must merge into the model, if there is such a one.
    """

    host: Host | Callable[[Look | None], Host]
    data: Dataset | Callable[[Cache], Examples]
    settings: Settings
    output: Path
    cache_folder: Path
    if_exists: IfExists = "stop"
    start_from: Adapter | Look | None = None  # A look on its own is a LoRA.
    processes: Processes = field(default_factory=Processes)
    spell: Spell = as_widget

    @property
    def folders(self) -> tuple[str, ...]:
        """The names of the subfolders, if each is to be a look."""
        return self.data.look_names if isinstance(self.data, Dataset) else ()

    @property
    def trigger(self) -> str:
        return self.data.trigger if isinstance(self.data, Dataset) else ""

    @property
    def writes(self) -> bool:
        """Of processes that train together, only the first saves and reports."""
        return self.processes.index == 0


@dataclass(frozen=True)
class Report:
    """How the adapter does at one step."""

    step: int
    movements: dict[str, Movement]  # of each trained look's gate, by the look's name
    held_out_loss: float | None
    samples: list[Image.Image]
    labels: list[str]  # each sample's step and prompt

    @property
    def verdict(self) -> str:
        """What the gates have learnt, in a line for each look."""
        if len(self.movements) == 1:
            return next(iter(self.movements.values())).verdict
        return "\n".join(f"{name}: {moved.verdict}" for name, moved in self.movements.items())

    def sheet(self) -> Image.Image:
        """The samples with their labels, as one picture."""
        return sheet(self.samples, self.labels)


class Observer(Protocol):
    """A front end. To stop the run it raises from any of these, and the run saves."""

    def progress(self, stage: str, done: int, total: int) -> None: ...
    def stepped(self, losses: list[float], total: int) -> None: ...
    def reported(self, report: Report) -> None: ...

"""One look in a run. Only the look whose turn it is has a trainer, and so memory on the device."""

import gc
import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..adapter import Look
from ..errors import SBAError
from ..gates.study import Movement, movement
from ..log import news
from .plan import Goal
from .publishing import published_look
from .trainer import Trainer


class Learner:
    """A look in training. Between its turns it is parked, with its state on the CPU.

    `state` is a stopped run's. One that is damaged raises a ValueError.
    """

    def __init__(
        self,
        goal: Goal,
        new_trainer: Callable[[], Trainer],
        state: dict[str, Tensor] | None = None,
    ) -> None:
        self.goal = goal
        self._new_trainer = new_trainer
        self._parked_state = state
        self._trainer: Trainer | None = None
        self._published: tuple[int, Look] | None = None  # with the step that it is of

        trainer = self.trainer()
        self.length = trainer.settings.steps
        self.grid = trainer.grid
        self.size = trainer.parameters.values.nbytes
        self.divergence: str | None = None  # a warning, while it does much worse than at its start
        if self.losses:
            self.check_divergence()

    def trainer(self) -> Trainer:
        """Its trainer, which is made anew if it was parked."""
        if self._trainer is None:
            trainer = self._new_trainer()
            if self._parked_state is not None:
                trainer.restore(self._parked_state)
            self._trainer = trainer
            self._parked_state = None
            self.losses = trainer.losses
        return self._trainer

    def park(self) -> None:
        """Gives back its memory on the device."""
        if self._trainer is None:
            return
        self.close()
        self.look()
        self._parked_state = {name: tensor.cpu() for name, tensor in self.state().items()}
        on_a_card = self._trainer.denoiser.device != torch.device("cpu")
        self._trainer = None
        if on_a_card:
            gc.collect()  # A trainer and its graphs refer to each other.

    def close(self) -> None:
        """Frees its CUDA graphs."""
        if self._trainer:
            self._trainer.close()

    def state(self) -> dict[str, Tensor]:
        return self._parked_state or self.trainer().state()

    def look(self) -> Look:
        """The look as a file would now hold it."""
        if self._published is None or self._published[0] != len(self.losses):
            self._published = None  # so that two are never held
            self._published = len(self.losses), published_look(self.trainer(), self.goal)
        return self._published[1]

    def movement(self) -> Movement:
        return movement(self.look().gate, self.grid)

    def check_divergence(self) -> None:
        """Warns once when it diverges. It may yet recover."""
        warning = self.trainer().divergence()
        if warning and not self.divergence:
            news.warning("%s: %s", self.goal.name, warning)
        self.divergence = warning

    def is_sound(self) -> bool:
        """False if its steps were mostly skipped, or its weights no longer give a finite loss."""
        if self._trainer is None or not self.losses:
            return True
        if len(self.losses) == self.length:
            try:
                self._trainer.check_finite()
            except SBAError:
                return False
        if math.isfinite(self.losses[-1]):
            return True
        return self._trainer.divergence() is None

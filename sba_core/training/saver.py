"""Writes a run's adapter, state and kept saves, in an order that loses nothing at any point."""

from ..adapter import Adapter
from ..errors import SBAError
from ..file_format import save_adapter
from ..log import news
from ..storage import replacing
from . import saves
from .job import Job, Report
from .output import is_save_of, is_unfinished
from .state import State, state_path, write_state


class Saver:
    """The output follows a run from save to save, unless a finished adapter has the name.

    That one stays until the run has finished too, and is then kept among the saves.
    """

    def __init__(self, job: Job, saved_step: int) -> None:
        self.job = job
        self.output = job.output
        self.saved_step = saved_step  # of the state on disk; 0 if there is none of this run

    def is_held(self, state: State) -> bool:
        """Whether the output is a file that only a finished run may replace."""
        return self.output.exists() and not is_unfinished(self.output, state.record.id)

    def save(self, adapter: Adapter, state: State, *, keep: bool) -> None:
        """Saves an unfinished run. `keep` adds it to the saves, as does an output that is held."""
        record, step = state.record, len(state.losses)
        record.finished = False
        self._write_state(state)
        held = self.is_held(state)
        if not held:
            save_adapter(adapter, self.output)
        limit = self.job.settings.keep_saves
        if limit and (keep or held):
            save_adapter(adapter, saves.save_path(self.output, record.number, step))
            saves.drop_oldest(self.output, record.number, limit)

    def finish(self, adapter: Adapter, state: State, divergence: str | None) -> None:
        """Saves a finished run. One that has diverged replaces no finished adapter."""
        record, step = state.record, len(state.losses)
        if self.is_held(state) and not is_save_of(self.output, record.id, step):
            if divergence:
                aside = saves.save_path(self.output, record.number, step)
                save_adapter(adapter, aside)
                record.finished = True
                self._write_state(state)
                raise SBAError(
                    f"{divergence} {self.output.name} stays as it was, and this run's result is "
                    f"{aside.parent.name}/{aside.name}."
                )
            copy = saves.keep_finished(self.output)
            news.info("The earlier %s is kept as %s/%s.", self.output.name, *copy.parts[-2:])
        save_adapter(adapter, self.output)
        record.finished = True
        try:
            self._write_state(state)
        except SBAError as error:
            news.warning("%s The adapter is saved all the same.", error)

    def keep_samples(self, report: Report, state: State) -> None:
        """Puts the samples beside their save. Those of a finished run are always kept."""
        save = saves.save_path(self.output, state.record.number, report.step)
        if not report.samples or not (save.exists() or state.record.finished):
            return
        try:
            with replacing(save.with_suffix(".png"), durable=False) as file:
                report.sheet().save(file, "PNG")
        except SBAError as error:
            news.warning("%s", error)

    def _write_state(self, state: State) -> None:
        write_state(state_path(self.output), state)
        self.saved_step = len(state.losses)

"""A whole training run, from a job to a file, such that no ending loses it."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from .. import metadata as keys
from ..adapter import Adapter, Look
from ..errors import SBAError
from ..log import news
from .host import Host, is_out_of_memory
from .job import IfExists, Job, Observer, Spell
from .learner import Learner
from .output import check_room, claimed
from .preparation import Preparation
from .publishing import for_model_managers
from .resuming import CantResume, check_name, stopped_run
from .saver import Saver
from .state import State
from .turns import next_turns

# A state is three times its looks' size and exists twice while it is replaced, beside two adapters.
ROOM_PER_BYTE = 8


def check_output(output: Path, if_exists: IfExists, spell: Spell) -> None:
    """Raises what `train` would about its output, for a front end that has slow work before it."""
    with claimed(output):
        check_name(output, if_exists, spell)


def train(job: Job, observer: Observer) -> tuple[Adapter, list[float]]:
    """Does the job. Returns the adapter as it was saved, and each step's loss."""
    with claimed(job.output) if job.writes else nullcontext():
        check_name(job.output, job.if_exists, job.spell)
        try:
            return _TrainingRun(job, observer, _prepare(job, observer)).finish()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
    # Raised from the handler, it would keep the failed step's tensors alive in its traceback.
    raise _out_of_memory(job)


def _prepare(job: Job, observer: Observer) -> Preparation:
    """Goes on with the stopped run if there is one. Overwrite starts again where it can't."""
    loaded: list[Host] = []

    def load_host(to_merge: Look | None) -> Host:
        if not loaded:
            loaded.append(job.host(to_merge) if callable(job.host) else job.host)
        return loaded[0]

    try:
        prepared = Preparation(job, observer, stopped_run(job), load_host)
        planned = sum(learner.length for learner in prepared.learners)
        if job.if_exists != "overwrite" or len(prepared.state.losses) <= planned:
            return prepared
        cause = f"the stopped run is past step {planned}"
        del prepared
    except CantResume as refusal:
        if job.if_exists != "overwrite":
            raise
        cause = refusal.cause
    news.info("Starting again from step 0, as %s.", cause)
    return Preparation(job, observer, None, load_host)


def _out_of_memory(job: Job) -> SBAError:
    spell = job.spell
    smaller = f"{spell('batch_size')} ({spell('accumulation')} makes up for it), "
    smaller += f"{spell('resolution')} or {spell('rank')}"
    keeping = ""
    if job.output.exists():
        keeping = f" Set its {spell('start_from')} to the last save to keep what was learnt."
    return SBAError(
        f"Out of memory. Set {spell('checkpointing')} to on and turn {spell('cuda_graphs')} off, "
        f"then go on with {spell('resume')}. If that is not enough, lower {smaller} in a new run, "
        f"under another name or with {spell('overwrite')}.{keeping}"
    )


class _TrainingRun:
    """The loop: rounds in which each look takes a turn, with a save and a report after each."""

    def __init__(self, job: Job, observer: Observer, prepared: Preparation) -> None:
        self.job = job
        self.observer = observer
        self.prepared = prepared
        self.learners = prepared.learners
        self.losses = prepared.state.losses
        self.total = sum(max(one.length, len(one.losses)) for one in self.learners)
        self.saver = Saver(job, len(self.losses))

    def finish(self) -> tuple[Adapter, list[float]]:
        if self.job.writes and len(self.losses) < self.total:
            check_room(self.job.output, ROOM_PER_BYTE * sum(one.size for one in self.learners))
        self._announce()
        try:
            self._train()
            adapter = self._save_as_finished()
        except BaseException:
            self._save_as_stopped()
            raise
        finally:
            for learner in self.learners:
                learner.close()
        news.info("Saved %s after %s steps.", self.job.output.name, len(self.losses))
        self._report(adapter)
        return adapter, self.losses

    def _announce(self) -> None:
        for learner in self.learners:
            news.info("%s: %s steps.", learner.goal.describe(), learner.length)
        for look in self.prepared.plan.untouched:
            wordless = "" if look.words else " It has no word, so it acts on every prompt."
            news.info("%s stays as it is.%s", look.name, wordless)
        if self.job.folders and self.job.trigger:
            news.info(
                '"%s" is in every caption, but only folders\' names call looks.', self.job.trigger
            )
        if len(self.losses) < self.total and self.saver.is_held(self.prepared.state):
            news.info("%s stays as it is until this run has finished.", self.job.output.name)
        if 0 < len(self.losses) < self.total:
            news.info("Resuming from step %s.", len(self.losses))
        elif self.losses:
            length = self.job.spell("epochs" if self.job.settings.epochs else "steps")
            news.info("No steps are left. Raise %s to train further.", length)

    def _train(self) -> None:
        every = self.prepared.settings.save_every
        if not self.losses and self.total:
            self._report(self._adapter(), with_samples=False)
        while len(self.losses) < self.total:
            taken = [len(learner.losses) for learner in self.learners]
            lengths = [learner.length for learner in self.learners]
            turns = next_turns(taken, lengths, every - len(self.losses) % every)
            for learner, steps in zip(self.learners, turns, strict=True):
                if steps:
                    self._take_turn(learner, steps)
            if len(self.losses) < self.total and self._is_sound():
                self._save_on_the_way()

    def _take_turn(self, learner: Learner, steps: int) -> None:
        for other in self.learners:
            if other is not learner:
                other.park()
        trainer = learner.trainer()
        for _ in range(steps):
            self.losses.append(trainer.step())
            if len(trainer.losses) == learner.length:
                trainer.check_finite()
            self.observer.stepped(self.losses, self.total)
        learner.check_divergence()

    def _save_on_the_way(self) -> None:
        if not self.job.writes:
            return
        adapter = self._adapter()
        try:
            self.saver.save(adapter, self._state(), keep=True)
        except (SBAError, OSError) as error:
            news.warning(
                "The save of step %s failed; the next will try again. %s", len(self.losses), error
            )
        self._report(adapter)

    def _save_as_finished(self) -> Adapter:
        adapter = self._adapter()
        warnings = [learner.divergence for learner in self.learners if learner.divergence]
        if self.job.writes:
            self.saver.finish(adapter, self._state(), warnings[0] if warnings else None)
        return adapter

    def _save_as_stopped(self) -> None:
        """Saves what is worth saving, and says truly how things stand."""
        step, saver = len(self.losses), self.saver
        if not self.job.writes or self.prepared.state.record.finished and step == saver.saved_step:
            return
        try:
            # Weights that give no finite loss must not replace a save, or pass for a finished run.
            is_first = not saver.saved_step and step < self.total
            if step > saver.saved_step and (is_first or self._is_sound()):
                saver.save(self._adapter(), self._state(), keep=False)
        except Exception as error:  # It must not hide what stopped the run.
            news.warning("Step %s could not be saved: %s", step, error)

        if not saver.saved_step:
            news.info("Stopped at step %s. Nothing was saved.", step)
        elif saver.saved_step < step:
            news.info("Stopped at step %s. The last save is of step %s.", step, saver.saved_step)
        else:
            going_on = self.job.spell(
                "overwrite" if self.job.if_exists == "overwrite" else "resume"
            )
            news.info("Stopped and saved at step %s. Run again with %s to go on.", step, going_on)

    def _is_sound(self) -> bool:
        return all(learner.is_sound() for learner in self.learners)

    def _state(self) -> State:
        looks = [learner.state() for learner in self.learners]
        return replace(self.prepared.state, looks=looks)

    def _adapter(self) -> Adapter:
        prepared, output = self.prepared, self.job.output
        metadata = for_model_managers(output.stem, prepared.examples, prepared.settings) | {
            keys.PREDICTION_TYPE: prepared.prediction,
            keys.MODEL_NAME: prepared.host.name,
            keys.STEPS: str(len(self.losses)),
            keys.PLANNED_STEPS: str(self.total),
            keys.RUN: prepared.state.record.id,
        }
        looks = prepared.plan.arranged([learner.look() for learner in self.learners])
        return Adapter(looks, metadata=metadata, name=output.name)

    def _report(self, adapter: Adapter, with_samples: bool = True) -> None:
        if not self.job.writes:
            return
        prepared = self.prepared
        movements = {learner.goal.name: learner.movement() for learner in self.learners}
        report = prepared.reviewer.report(
            prepared.denoiser, adapter, len(self.losses), movements, with_samples=with_samples
        )
        self.saver.keep_samples(report, prepared.state)
        self.observer.reported(report)

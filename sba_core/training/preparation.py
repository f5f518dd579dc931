"""From a job to looks that are ready for their next step. The quickest refusals come first."""

import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..adapter import Adapter, Look
from ..data.cache import Cache
from ..data.dataset import Dataset
from ..data.examples import Examples, encode_dataset
from ..errors import SBAError
from ..lora.host_parts import merged_kinds
from ..sdxl import FAMILY
from . import identity, old_run, saves
from .batches import steps_in_epoch, variety_of
from .host import Host, compute_dtype
from .job import Job, Observer
from .learner import Learner
from .plan import plan_of
from .resuming import CantResume, damaged
from .reviewer import Reviewer, typed_prompts
from .start import starting_look, with_projection
from .state import Record, State
from .trainer import Trainer
from .turns import even_shares

MODEL_NAME = "model"  # its key among a record's labels


class Preparation:
    """All that a run works with. Raises `CantResume` if `stopped` is not this job's run."""

    def __init__(
        self,
        job: Job,
        observer: Observer,
        stopped: State | None,
        load_host: Callable[[Look | None], Host],
    ) -> None:
        self.job = job
        self._stopped = stopped
        self.state = State(Record(uuid.uuid4().hex, saves.next_run(job.output)))
        self.state.record.overwrites = job.if_exists == "overwrite"
        if stopped:
            self.state = State(replace(stopped.record), stopped.losses, [], {}, stopped.fixed_gate)
        record = self.state.record
        self.settings = record.settings(job.settings)

        typed_prompts(self.settings)
        self.plan = plan_of(job, one_look=self.state.fixed_gate is not None)
        self._check_origins()
        record.identity, record.labels = identity.of_job(job, self.settings)
        self._compare()

        self.host = host = load_host(self.plan.to_merge)
        self.settings = replace(
            self.settings, resolution=self.settings.resolution or host.resolution
        )
        record.identity["resolution"] = self.settings.resolution
        record.labels[MODEL_NAME] = host.name
        self.state.probes = identity.probe_encoders(host)
        self._compare()

        self.examples = self._encode(observer)
        by_folder = {"": self.examples} | self.examples.by_look()
        by_look = [by_folder[goal.folder] for goal in self.plan.goals]
        lengths = self._lengths(by_look)
        self.reviewer = Reviewer(host, self.examples, by_look, self.settings, observer.progress)

        self.denoiser = host.denoiser(compute_dtype(self.settings.precision, host.device))
        self.prediction = "v" if self.denoiser.v_prediction else "epsilon"
        record.identity[identity.PICTURES] = self.examples.identity
        record.identity[identity.PREDICTION] = self.prediction
        self.state.probes |= identity.probe_denoiser(self.denoiser)
        self._compare()
        self._check_fit()

        self.learners: list[Learner] = []
        for examples, length in zip(by_look, lengths, strict=True):
            self._add_learner(examples, length)

    def _check_origins(self) -> None:
        for goal in self.plan.goals:
            if goal.origin and not goal.origin.layers:
                kind = merged_kinds(goal.origin) or "text encoder"
                raise SBAError(
                    f"{goal.origin.name} has only {kind} parts, which SBA can't train further. To "
                    "train a new look on top of it, put Load LoRA before Train SBA Adapter."
                )

    def _compare(self) -> None:
        """Checks all that is known so far against the stopped run."""
        if self._stopped is None:
            return
        then, now = self._stopped.record, self.state.record
        changes = identity.changed_values(then, now, self.job)
        for name in identity.changed_probes(self._stopped.probes, self.state.probes):
            changes.append(f"the {name} has changed")
        old, new = then.labels.get(MODEL_NAME), now.labels.get(MODEL_NAME)
        if changes and old and new and old != new:
            changes.append(f"the checkpoint was {old} and is now {new}")
        if changes:
            raise CantResume(self.job, *changes)

    def _encode(self, observer: Observer) -> Examples:
        data, settings = self.job.data, self.settings
        cache = Cache(self.job.cache_folder, self.host)
        if not isinstance(data, Dataset):
            return data(cache)
        dataset = self.plan.captioned(data)
        variety = variety_of(settings)
        return encode_dataset(
            dataset, cache, settings.resolution, settings.holdout, observer.progress, variety
        )

    def _lengths(self, by_look: list[Examples]) -> list[int]:
        """Each look's steps: an even share of `steps`, or else what its own pictures call for."""
        settings = self.settings
        if settings.steps >= 0 and not settings.epochs:
            if 0 < settings.steps < len(by_look):
                steps = self.job.spell("steps")
                raise SBAError(f"{steps} is {settings.steps}, too few for {len(by_look)} looks.")
            return even_shares(settings.steps, len(by_look))
        processes = self.job.processes.count
        return [settings.planned_steps(steps_in_epoch(e, settings, processes)) for e in by_look]

    def _check_fit(self) -> None:
        """The looks that don't train must fit too, as they go into the same file."""
        source, denoiser = self.job.start_from, self.denoiser
        if isinstance(source, Adapter):
            timestep = denoiser.alphas_cumprod.new_zeros(1).to(denoiser.device)
            z = denoiser.z(
                timestep, self.examples.pooled([self.examples.empty]).to(denoiser.device)
            )
            source.check_fits(FAMILY, denoiser.linears, z.shape[1])

    def _add_learner(self, examples: Examples, length: int) -> None:
        if self.learners:
            self.learners[-1].park()
        goal = self.plan.goals[len(self.learners)]
        settings = replace(self.settings, steps=length)
        start = starting_look(examples, self.denoiser, settings, goal.origin)
        try:
            if self.state.fixed_gate is not None:
                start = old_run.under_fixed_gate(start, self.state.fixed_gate, self.job)
            # Each look's saved state is let go once it is restored.
            state = self._stopped.looks.pop(0) if self._stopped else None
            if state and "projection" in state:
                start = with_projection(start, state["projection"])
            trainer = partial(Trainer, start, examples, self.denoiser, settings, self.job.processes)
            self.learners.append(Learner(goal, trainer, state))
        except SBAError:
            raise
        except (ValueError, IndexError) as error:
            if self._stopped is None:
                raise
            raise damaged(self.job, error) from None

"""A whole training run: encode, train, report and save, so that no ending loses it."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal, Protocol

import torch
from PIL import Image

from ..adapter import Adapter, Look
from ..data.cache import Cache
from ..data.dataset import Dataset
from ..data.examples import Examples, encode_dataset
from ..data.pictures import to_picture
from ..errors import SBAError
from ..file_format import load_adapter, save_adapter
from ..gates.study import Movement, movement
from ..storage import digest, refuse_existing
from .batches import steps_in_epoch
from .evaluation import EncodedPrompt, acting, fixed_noise_loss, sample
from .host import Host, compute_dtype
from .publishing import published, with_named_bases
from .settings import Settings
from .start import starting_look
from .state import load_state, save_state, settings_of_old_run, state_path
from .trainer import Processes, Trainer

IfExists = Literal["stop", "resume", "overwrite"]


@dataclass(frozen=True)
class Report:
    step: int
    movement: Movement
    held_out_loss: float | None
    samples: list[Image.Image]


class Observer(Protocol):
    """A front end. To stop the run it raises from any of these, and the run saves."""

    def progress(self, stage: str, done: int, total: int) -> None: ...
    def stepped(self, losses: list[float], total: int) -> None: ...
    def reported(self, report: Report) -> None: ...


@dataclass(frozen=True)
class Job:
    host: Host
    data: Dataset | Callable[[Cache], Examples]
    settings: Settings
    output: Path
    cache_folder: Path
    if_exists: IfExists = "stop"
    lora: Look | None = None  # an imported LoRA to start from
    processes: Processes = field(default_factory=Processes)


def check_output(output: Path, if_exists: IfExists) -> None:
    """Cheap, so front ends call it before they load a model."""
    if output.suffix != ".safetensors":
        raise SBAError(f"{output.name} must end in .safetensors.")
    if if_exists == "stop" and state_path(output).exists():
        raise SBAError(f"{output.name} has a run already. Resume it, or ask to overwrite.")
    if if_exists == "stop" or (if_exists == "resume" and not state_path(output).exists()):
        refuse_existing(output)


def train(job: Job, observer: Observer) -> tuple[Adapter, list[float]]:
    """Returns the adapter as it was saved, and each step's loss."""
    check_output(job.output, job.if_exists)
    try:
        return _Run(job, observer).finish()
    except torch.cuda.OutOfMemoryError:
        pass  # Raising from here would keep the failed step's tensors alive in the traceback.
    raise SBAError(
        "Out of GPU memory. Set checkpointing to on, lower batch_size (accumulation gives the "
        "same effect) or resolution, set samples to 0, or turn cuda_graphs off."
        + (" From a LoRA, activation none halves the rank." if job.lora else "")
    )


def _lora_digest(lora: Look) -> str:
    """As 0.1.0 took it, whose LoRAs had a gate with a bias of 30."""
    return digest(torch.full((1, 1), 30.0), *lora.tensors()[1:])


class _Run:
    def __init__(self, job: Job, observer: Observer) -> None:
        self.job, self.observer = job, observer
        host, data = job.host, job.data
        settings = replace(job.settings, resolution=job.settings.resolution or host.resolution)

        cache = Cache(job.cache_folder, host)
        if isinstance(data, Dataset):
            resolution, holdout = settings.resolution, settings.holdout
            examples = encode_dataset(data, cache, resolution, holdout, observer.progress)
        else:
            examples = data(cache)
        self.examples = examples
        self.prompts = [example.text for example in examples.some(16)]
        if settings.sample_prompt:
            self.prompts = [cache.add_caption(settings.sample_prompt)]

        epoch = steps_in_epoch(examples, settings, job.processes.count)
        settings = replace(settings, steps=settings.planned_steps(epoch))
        if job.if_exists == "resume" and state_path(job.output).exists():
            settings = settings_of_old_run(state_path(job.output), settings)

        self.denoiser = denoiser = host.denoiser(compute_dtype(settings.precision, host.device))
        start = starting_look(examples, denoiser, settings, job.lora)
        self.trainer = Trainer(start, examples, denoiser, settings, job.processes)
        self.settings = replace(settings, lr=self.trainer.lr)
        self.grid = self.trainer.grid

        self.identity = settings.fixed() | {
            "batch_size": settings.batch_size * job.processes.count,
            "the pictures or captions": examples.identity,
            "the LoRA to start from": job.lora and _lora_digest(job.lora),
        }
        self.run_id = digest(self.identity)
        self.saved_at = -1
        if job.if_exists == "resume" and state_path(job.output).exists():
            self._resume()

    def _resume(self) -> None:
        output = self.job.output
        saved = load_state(state_path(output), self.trainer, self.identity)
        if output.exists() and load_adapter(output).metadata.get("sba.run") != digest(saved):
            refuse_existing(output)  # Another adapter has taken the name since.

    def finish(self) -> tuple[Adapter, list[float]]:
        trainer, settings = self.trainer, self.settings
        losses = trainer.losses
        began_at = len(losses)
        try:
            if not losses:
                self._report(samples=0)
            while len(losses) < settings.steps:
                trainer.step()
                self.observer.stepped(losses, settings.steps)
                due = len(losses) % settings.save_every == 0 and len(losses) < settings.steps
                if due and not math.isnan(losses[-1]):
                    self._save()
                    self._report(settings.samples)
        except BaseException:
            # Weights that have stopped giving a finite loss must not replace an earlier save.
            diverged = losses and math.isnan(losses[-1]) and (began_at or self.saved_at > 0)
            if len(losses) > began_at and not diverged:
                self._save_after_failure()
            raise
        adapter = self._save()
        self._report(settings.samples)
        return adapter, losses

    def _save(self) -> Adapter:
        job, step = self.job, len(self.trainer.losses)
        facts = {
            "modelspec.prediction_type": "v" if self.denoiser.v_prediction else "epsilon",
            "ss_sd_model_name": job.host.name,
            "ss_steps": str(step),
            "sba.run": self.run_id,
        }
        look = with_named_bases(self.trainer.look(), self.grid, self.trainer.probes)
        dtype = torch.float32 if job.lora else torch.float16  # A LoRA must come through exactly.
        adapter = published(look, self.grid, self.examples, self.settings, facts, job.output, dtype)
        if job.processes.index == 0 and step != self.saved_at:
            save_state(state_path(job.output), self.trainer, self.identity)
            save_adapter(adapter, job.output)
            self.saved_at = step
        return adapter

    def _save_after_failure(self) -> None:
        try:
            self._save()
        except Exception as error:  # It must not hide what stopped the run.
            logging.getLogger("sba").error("The last steps could not be saved: %s", error)

    def _report(self, samples: int) -> None:
        if self.job.processes.index:
            return
        examples, denoiser, progress = self.examples, self.denoiser, self.observer.progress
        look, cache, host = self.trainer.look(), examples.cache, self.job.host
        adapted, loss, pictures = acting(denoiser, Adapter((look,))), None, []
        if examples.held_out:
            scoring = partial(progress, "Held-out loss")
            loss = fixed_noise_loss(examples.held_out, cache, denoiser, adapted, scoring)
        for i in range(samples):
            texts = examples.empty, self.prompts[i % len(self.prompts)]
            negative, positive = [EncodedPrompt(None, *cache.embedding(text)) for text in texts]
            side = self.settings.resolution
            sampling = partial(progress, "Sampling")
            latent = sample(adapted, positive, negative, side, i, host.guidance, count=sampling)
            pictures.append(to_picture(host.decode(latent)[0]))
        step = len(self.trainer.losses)
        self.observer.reported(Report(step, movement(look.gate, self.grid), loss, pictures))

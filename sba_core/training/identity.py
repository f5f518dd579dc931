"""What must stay the same for a stopped run to go on, and how to tell what has changed."""

import json
from typing import Any

import torch
from torch import Tensor

from ..adapter import Adapter, Look
from ..data.dataset import Dataset
from ..data.identity import of_dataset
from ..storage import digest
from .host import Denoiser, Host
from .job import Job
from .settings import Settings
from .state import Record

# Keys of `Record.identity`, beside the names of settings.
PICTURES = "pictures"
START = "start_from"
PREDICTION = "prediction"

# How far a probe may be from the saved one, as a share of its length. Another precision, card or
# host must pass, and the encoders compute in the precision that the model's weights are only in.
MARGINS = {"model": 0.01, "noise schedule": 0.001, "CLIP": 0.05, "VAE": 0.05}
PROBE_TEXT = "a photo of a red fox in the snow, 1girl, masterpiece, oil painting"


def of_job(job: Job, settings: Settings) -> tuple[dict[str, Any], dict[str, str]]:
    """The values that are known before a model is loaded, and labels for those that are digests."""
    values = settings.fixed()
    values["batch_size"] *= job.processes.count
    if not settings.resolution:
        del values["resolution"]
    values[START] = job.start_from and of_start(job.start_from)
    labels = {START: job.start_from.name if job.start_from else "none"}
    if isinstance(job.data, Dataset):
        values["trigger"] = job.trigger
        values["folders_as_bases"] = bool(job.folders)
        values[PICTURES] = of_dataset(job.data)[0]
        labels[PICTURES] = f"{len(job.data.pictures) + len(job.data.regularisation)} pictures"
    return values, labels


def of_start(start: Adapter | Look) -> str:
    """A digest of the weights that a run starts from."""
    tensors = start.tensors()
    for look in start.looks if isinstance(start, Adapter) else [start]:
        if look.host_part:
            tensors += [tensor for _, tensor in sorted(look.host_part.tensors.items())]
    return digest(*tensors)


def probe_encoders(host: Host) -> dict[str, Tensor]:
    """What the VAE makes of a smooth picture, and the text encoders of a prompt."""
    ramp = torch.linspace(0, 1, 64).expand(64, 64)
    picture = torch.stack([ramp, ramp.T, (ramp * ramp.T * 12).sin() / 2 + 0.5])
    context, pooled = host.encode_text(PROBE_TEXT)
    # The start mark's row would outweigh the words: in CLIP it has values in the hundreds.
    text = torch.cat([context[1:9].flatten(), pooled])
    return {"CLIP": text.float().cpu(), "VAE": host.encode_pixels(picture[None]).float().cpu()}


def probe_denoiser(denoiser: Denoiser) -> dict[str, Tensor]:
    levels = denoiser.alphas_cumprod.float().cpu()
    return {"model": denoiser.sample_of_weights(), "noise schedule": levels}


def changed_values(then: Record, now: Record, job: Job) -> list[str]:
    """A phrase for each value that differs. A setting newer than the run had its default."""
    before = Settings().fixed() | then.identity
    changes = []
    for key, value in now.identity.items():
        if before.get(key, value) == value:
            continue
        old, new = then.labels.get(key), now.labels.get(key)
        if key == PICTURES:
            counts = f" ({old} then, {new} now)" if old and new and old != new else ""
            changes.append(f"the pictures or captions have changed{counts}")
        elif key == START and old in (None, new):
            changes.append(f"{job.spell(key)} is not the file that the run began with")
        elif key == START:
            changes.append(f"{job.spell(key)} was {old} and is now {new}")
        elif key == PREDICTION:
            changes.append(f"the model's prediction type was {before[key]} and is now {value}")
        else:
            changes.append(f"{job.spell(key)} was {_shown(before[key])} and is now {_shown(value)}")
    return changes


def changed_probes(then: dict[str, Tensor], now: dict[str, Tensor]) -> list[str]:
    """The names of the probes that differ."""
    changed = []
    for name, probe in now.items():
        old = then.get(name, probe)
        if old.shape != probe.shape or not (probe - old).norm() <= MARGINS[name] * probe.norm():
            changed.append(name)
    return changed


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return json.dumps(value, ensure_ascii=False)[:100]

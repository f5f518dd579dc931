"""Short training runs on the demo model."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch

from sba_core.data.dataset import read_dataset
from sba_core.demo import styles
from sba_core.file_format import load_adapter
from sba_core.training.evaluation import AdaptedModel, fixed_noise_loss, sample
from sba_core.training.job import Job
from sba_core.training.run import train
from sba_core.training.settings import Settings
from tests.folders import encoded

QUICK = {"steps": 6, "rank": 2, "resolution": 64, "samples": 0}


class Watcher:
    """An `Observer` that keeps its reports, and presses Ctrl-C after the step `stop_at`."""

    def __init__(self, stop_at=None):
        self.stop_at = stop_at
        self.steps = []
        self.reports = []

    def progress(self, stage, done, total):
        pass

    def stepped(self, losses, total):
        self.steps.append(len(losses))
        if len(losses) == self.stop_at:
            raise KeyboardInterrupt

    def reported(self, report):
        self.reports.append(report)


def pictures(folder, style=styles.blueprint, count=4, **options):
    return styles.write_pictures(folder, style, count, **{"side": 64} | options)


@patch("sba_core.training.trainer.CHECK_BATCHES", 1)
@patch("sba_core.training.reviewer.sample", partial(sample, steps=2))
def run(host, data, output, if_exists="stop", observer=None, start_from=None, **settings):
    """`data` is a folder or a `Dataset`.

    Its samples and checks for divergence are short, as they would cost more than its few steps.
    """
    dataset = data if hasattr(data, "pictures") else read_dataset(data)
    chosen = Settings(**QUICK | settings)
    job = Job(host, dataset, chosen, output, output.parent / "cache", if_exists, start_from)
    return train(job, observer or Watcher())


def altered(host, spoil=None, denoiser=None, **parts):
    """The host with other `parts`, or other fields of its `denoiser`.

    The UNet's output in each training step goes through `spoil(output, step)`, from step 1.
    """
    original, steps = host.denoiser(torch.float32), []

    def predict(x, *inputs):
        output = original.predict(x, *inputs)
        if torch.is_grad_enabled() and x.any():  # The probes of memory are all zeros.
            steps.append(len(steps) + 1)
        return spoil(output, len(steps)) if spoil else output

    names = "name", "resolution", "guidance", "device", "encode_pixels", "encode_text", "decode"
    kept = {name: getattr(host, name) for name in names}
    changed = replace(original, predict=predict, **denoiser or {})
    return SimpleNamespace(**kept | parts, denoiser=lambda _: changed)


def loss_on(host, folder, adapter, controls=None, side=128, **reading):
    examples, denoiser = encoded(host, folder, side, **reading), host.denoiser(torch.float32)
    model = AdaptedModel(denoiser, adapter, controls)
    return fixed_noise_loss(examples.train, examples.cache, denoiser, model)


def step_in(path):
    return int(load_adapter(path).metadata["ss_steps"])


def assert_same_files(one, other, tolerance=0):
    tensors = (load_adapter(path).tensors() for path in (one, other))
    torch.testing.assert_close(*tensors, rtol=0, atol=tolerance)

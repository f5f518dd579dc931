"""Short training runs on the demo model."""

import torch

from benchmarks.measuring import Silent
from sba_core.data.cache import Cache
from sba_core.data.dataset import read_dataset
from sba_core.data.examples import encode_dataset
from sba_core.demo import styles
from sba_core.file_format import load_adapter
from sba_core.training.evaluation import acting, fixed_noise_loss
from sba_core.training.run import Job, train
from sba_core.training.settings import Settings

QUICK = {"steps": 6, "rank": 2, "resolution": 64, "samples": 0}


def pictures(folder, style=styles.blueprint, count=4, **options):
    return styles.write_pictures(folder, style, count, **{"side": 64} | options)


def run(host, data, output, if_exists="stop", observer=None, lora=None, **settings):
    dataset = data if hasattr(data, "pictures") else read_dataset(data)
    job = Job(
        host,
        dataset,
        Settings(**QUICK | settings),
        output,
        output.parent / "cache",
        if_exists,
        lora,
    )
    return train(job, observer or Silent())


def encoded(host, folder, side=64, **reading):
    cache = Cache(folder.parent / "cache", host)
    return encode_dataset(read_dataset(folder, **reading), cache, side, 0, Silent().progress)


def loss_on(host, folder, adapter, controls=None, side=128):
    examples, denoiser = encoded(host, folder, side), host.denoiser(torch.float32)
    return fixed_noise_loss(
        examples.train, examples.cache, denoiser, acting(denoiser, adapter, controls)
    )


def assert_same_files(one, other, tolerance=0):
    tensors = (load_adapter(path).tensors() for path in (one, other))
    torch.testing.assert_close(*tensors, rtol=0, atol=tolerance)

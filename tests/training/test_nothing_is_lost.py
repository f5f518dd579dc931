import json
import math
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks.measuring import Silent
from sba_core.data.dataset import read_dataset
from sba_core.demo import styles
from sba_core.demo.host import DemoHost
from sba_core.errors import SBAError
from sba_core.file_format import load_adapter
from tests.runs import assert_same_files, pictures, run


class Stopping(Silent):
    def __init__(self, at):
        super().__init__()
        self.at = at

    def stepped(self, losses, total):
        if len(losses) == self.at:
            raise KeyboardInterrupt


def failing(host, spoil):
    """A host whose UNet's output goes through `spoil(output, calls)`."""
    denoiser, calls = host.denoiser(torch.float32), []

    def predict(*inputs):
        calls.append(1)
        return spoil(denoiser.predict(*inputs), len(calls))

    parts = ("name", "resolution", "device", "encode_pixels", "encode_text")
    kept = {part: getattr(host, part) for part in parts}
    return SimpleNamespace(**kept, denoiser=lambda _: replace(denoiser, predict=predict))


@pytest.fixture
def data(tmp_path):
    for style in (styles.ink, styles.neon):
        pictures(tmp_path / "data" / style.__name__, style, 2)
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("by_folder", "settings"),
    [(False, {"accumulation": 2}), (True, {"batch_size": 2}),
     (False, {"gate": "author", "adaptive_rank": True, "sparsity": 0.01})],
)  # fmt: skip
def test_resuming_any_number_of_times_gives_the_unbroken_runs_tensors(
    host, data, by_folder, settings
):
    dataset, settings = read_dataset(data, folders_as_bases=by_folder), settings | {"steps": 8}
    whole, broken = data.parent / "whole.safetensors", data.parent / "broken.safetensors"
    _, losses = run(host, dataset, whole, **settings)
    for step in (2, 3, 6):
        with pytest.raises(KeyboardInterrupt):
            run(host, dataset, broken, "resume", Stopping(step), **settings)
        assert load_adapter(broken).metadata["ss_steps"] == str(step)
    for _ in range(2):  # The second time there is nothing left to do.
        assert run(host, dataset, broken, "resume", **settings)[1] == losses
        assert_same_files(whole, broken)
    assert run(host, dataset, data.parent / "other.safetensors", seed=1, **settings)[1] != losses


def test_nothing_is_overwritten_unasked(host, data):
    output, other = data.parent / "a.safetensors", data.parent / "b.safetensors"
    run(host, data, output, steps=1)
    run(host, data, other, steps=1, seed=1)
    before = output.read_bytes()
    with pytest.raises(SBAError, match="has a run already"):
        run(host, data, output)
    with pytest.raises(SBAError, match="changed: rank"):
        run(host, data, output, "resume", rank=3)
    tuned = DemoHost(torch.device("cpu"))
    for weight in tuned.unet.parameters():
        weight.data *= 1.1
    with pytest.raises(SBAError, match="changed: the model"):
        run(tuned, data, output, "resume")
    assert output.read_bytes() == before

    shutil.copy(other, output)
    with pytest.raises(SBAError, match="exists already"):
        run(host, data, output, "resume")
    (data / "ink" / "000.txt").write_text("edited")
    with pytest.raises(SBAError, match="changed: the pictures or captions"):
        run(host, data, other, "resume", seed=1)
    assert_same_files(output, other)
    assert (
        run(host, data, output, "overwrite", rank=3, steps=1)[0]
        .layers["middle_block.1.proj_in"]
        .rank
        == 3
    )


def test_a_bad_step_is_skipped_and_a_run_of_them_stops_with_the_cause(host, data):
    output = data.parent / "a.safetensors"
    _, losses = run(failing(host, lambda y, call: y * math.nan if call == 3 else y), data, output)
    assert sum(map(math.isnan, losses)) == 1
    with pytest.raises(SBAError, match="not finite for 20 steps.*Lower the rate"):
        run(
            failing(host, lambda y, call: y * math.inf if call > 4 else y),
            data,
            output,
            "overwrite",
            steps=99,
        )
    assert load_adapter(output).layers["middle_block.1.proj_in"].up.any()


def test_a_diverged_run_keeps_its_last_good_save(host, data):
    diverging = failing(host, lambda y, call: y * math.inf if call > 4 else y)
    with pytest.raises(SBAError, match="not finite"):
        run(diverging, data, data.parent / "a.safetensors", steps=99, save_every=2)
    assert load_adapter(data.parent / "a.safetensors").metadata["ss_steps"] == "2"


def test_out_of_memory_saves_and_says_what_to_lower(host, data, denoiser):
    def exhaust(output, call):
        if call == 4:
            raise torch.cuda.OutOfMemoryError
        return output

    with pytest.raises(SBAError, match="lower batch_size"):
        run(failing(host, exhaust), data, data.parent / "a.safetensors", checkpointing="on")
    assert load_adapter(data.parent / "a.safetensors").metadata["ss_steps"] == "2"
    assert not any("forward" in vars(module) for module in denoiser.unet.modules())


def command(data, name, *flags):
    paths = (
        "--data",
        data,
        "--output",
        data.parent / f"{name}.safetensors",
        "--cache",
        data.parent / "cache",
    )
    return [
        "-m",
        "sba_core",
        "train",
        "--model",
        "demo",
        "--resolution",
        "64",
        "--samples",
        "0",
        *map(str, paths),
        *flags,
    ]


def test_the_command_survives_a_kill_and_ctrl_c(host, data):
    output, steps = data.parent / "a.safetensors", 0
    for ending, code in ((signal.SIGKILL, -9), (signal.SIGINT, 130)):
        flags = "--steps", "100000", "--save-every", "3", "--resume"
        process = subprocess.Popen([sys.executable, *command(data, "a", *flags)])
        while not output.exists() or int(load_adapter(output).metadata["ss_steps"]) < steps + 6:
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(ending)
        assert process.wait() == code
        steps = int(load_adapter(output).metadata["ss_steps"])
    assert list((data.parent / "a.logs").glob("events.out.tfevents.*"))
    assert str(data.parent) not in json.dumps(load_adapter(output).metadata)


def test_two_processes_equal_one_with_the_doubled_batch(host, data):
    flags = "--steps", "5", "--rank", "2", "--folders-as-bases"
    launch = (
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    )
    subprocess.run(
        [sys.executable, *launch, *command(data, "two", *flags)], check=True, timeout=300
    )
    run(
        host,
        read_dataset(data, folders_as_bases=True),
        data.parent / "one.safetensors",
        steps=5,
        batch_size=2,
    )
    assert_same_files(data.parent / "one.safetensors", data.parent / "two.safetensors", 1e-3)

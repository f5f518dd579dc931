"""Every `sba` command on the card, and sampling in Diffusers."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from sba_core.cli.main import build_parser, main
from sba_core.demo import ADAPTER_FOLDER, LORA_FOLDER
from sba_core.file_format import load_adapter, save_adapter
from sba_core.integrations.diffusers import attach
from sba_core.integrations.diffusers_unet import unet_linears, z_width
from tests.adapters import assert_same_effect, random_adapter, sizes_of
from tests.pipelines import latents_of, tiny_pipeline
from tests.runs import pictures

ran = set()


@pytest.fixture
def sba(capsys):
    """Runs a command and returns what it printed."""

    def run(command, *arguments):
        main([command, *map(str, arguments)])
        ran.add(command)
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds `data` to train on, a Diffusers `model`, and an adapter for that, `tiny`."""
    folder = tmp_path_factory.mktemp("commands")
    pictures(folder / "data", count=1)
    pipeline = tiny_pipeline(folder)
    pipeline.save_pretrained(folder / "model")
    sizes = sizes_of(unet_linears(pipeline.unet))
    adapter = random_adapter(sizes, z_width(pipeline.unet), size=0.5, activation="none")
    save_adapter(adapter, folder / "tiny.safetensors")
    return folder


def test_train_resume_and_evaluate(sba, folder, replays, caplog, monkeypatch):
    adapter = folder / "trained.safetensors"
    shared = "--model", "demo", "--data", folder / "data", "--cache", folder, "--resolution", 64
    training = "--output", adapter, "--rank", 2, "--samples", 0, "--resume"
    sba("train", *shared, *training, "--steps", 1, "--precision", "bf16")
    sba("train", *shared, *training, "--steps", 3, "--precision", "fp16")
    assert replays and "without CUDA graphs" not in caplog.text
    assert load_adapter(adapter).metadata["ss_steps"] == "3"

    monkeypatch.setattr("sba_core.training.evaluation.DRAWS", 2)
    assert 0 < json.loads(sba("evaluate", *shared, "--json", "--adapter", adapter))["loss"] < 1


def test_a_pipeline_on_the_card_gives_the_cpus_picture(folder):
    pipeline = tiny_pipeline(folder)
    base = latents_of(pipeline)
    attach(pipeline, folder / "tiny.safetensors")
    expected = latents_of(pipeline)
    actual = latents_of(pipeline.to("cuda", torch.float16))
    assert actual.is_cuda
    assert_same_effect(actual.cpu(), expected, base, 0.1)


def test_sample(sba, folder):
    grid = folder / "grid.png"
    files = "--model", folder / "model", "--adapter", folder / "tiny.safetensors", "--output", grid
    sba("sample", *files, "--prompt", "a star", "--steps", 1, "--precision", "fp16")
    assert np.asarray(Image.open(grid)).std() > 5


def test_export(sba, folder, monkeypatch):
    monkeypatch.setattr("sba_core.cli.export.STEPS", 1)
    monkeypatch.setattr("sba_core.lora.fitting.ROUNDS", 2)
    lora = folder / "lora.safetensors"
    files = "--model", "demo", "--adapter", ADAPTER_FOLDER / "demo_styles.safetensors"
    sba("export", *files, "--output", lora, "--prompt", "ink", "--resolution", 64, "--cfg", 1)
    assert all(tensor.isfinite().all() for tensor in load_file(lora).values())


def test_the_commands_that_need_no_model(sba, folder):
    mix = folder / "mix.safetensors"
    both = folder / "both.safetensors"
    assert "000.png" in sba("dataset", folder / "data")
    sba("import-lora", *sorted(LORA_FOLDER.iterdir()), "--output", mix)
    sba("combine", mix, ADAPTER_FOLDER / "demo_styles.safetensors", "--output", both)
    assert "sba_demo_ink" in sba("info", both)


def test_the_tests_above_ran_every_command():
    (commands,) = [action.choices for action in build_parser()._actions if action.choices]
    assert set(commands) - ran == set()

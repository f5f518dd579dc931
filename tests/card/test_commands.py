"""Every `sba` command on the card, and sampling in Diffusers."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from sba_core.cli.main import build_parser, main
from sba_core.demo import ADAPTER_FOLDER, LORA_FOLDER
from sba_core.file_format import load_adapter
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
    """Holds a Diffusers `model`, and `data` to train on."""
    folder = tmp_path_factory.mktemp("commands")
    tiny_pipeline(folder).save_pretrained(folder / "model")
    pictures(folder / "data", count=1)
    return folder


def test_train_resume_and_evaluate(sba, folder, replays, caplog):
    adapter = folder / "trained.safetensors"
    shared = "--model", folder / "model", "--data", folder / "data", "--cache", folder / "cache"
    training = "--output", adapter, "--rank", 2, "--lr", 0.02, "--resume"
    sba("train", *shared, *training, "--steps", 2, "--samples", 0, "--precision", "fp16")
    sba("train", *shared, *training, "--steps", 4, "--samples", 0, "--precision", "bf16")
    assert replays and "without CUDA graphs" not in caplog.text
    assert load_adapter(adapter).metadata["ss_steps"] == "4"

    loss = json.loads(sba("evaluate", *shared, "--json", "--adapter", adapter))["loss"]
    assert 0.5 < loss < 2  # A random model guesses none of the noise, whose variance is 1.


def test_a_pipeline_on_the_card_gives_the_cpus_picture(folder):
    pipeline = tiny_pipeline(folder)
    base = latents_of(pipeline)
    sizes = sizes_of(unet_linears(pipeline.unet))
    attach(pipeline, random_adapter(sizes, z_width(pipeline.unet), size=0.5))
    expected = latents_of(pipeline)
    actual = latents_of(pipeline.to("cuda", torch.float16))
    assert actual.is_cuda
    assert_same_effect(actual.cpu(), expected, base, 0.1)


def test_sample(sba, folder):
    grid = folder / "grid.png"
    subject = "--adapter", ADAPTER_FOLDER / "demo_styles.safetensors", "--prompt", "a star, neon"
    sba("sample", "--model", "demo", *subject, "--output", grid, "--steps", 1, "--resolution", 64)
    assert np.asarray(Image.open(grid)).std() > 5


def test_the_commands_that_need_no_model(sba, folder):
    mix = folder / "mix.safetensors"
    assert "000.png" in sba("dataset", folder / "data")
    sba("import-lora", *sorted(LORA_FOLDER.iterdir()), "--output", mix)
    assert "sba_demo_ink" in sba("info", mix)


def test_the_tests_above_ran_every_command(card):
    (commands,) = [action.choices for action in build_parser()._actions if action.choices]
    assert set(commands) - ran == set()

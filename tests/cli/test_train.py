"""`sba train` and `sba evaluate`, as people type them."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from sba_core.cli.console import Console
from sba_core.cli.flags import with_flag_files
from sba_core.cli.main import main
from sba_core.data.dataset import read_dataset
from sba_core.demo import styles
from sba_core.file_format import load_adapter
from sba_core.integrations.diffusers_unet import unet_linears
from sba_core.storage import partial_files
from sba_core.training.saves import saves_of
from tests.adapters import sizes_of, write_lora
from tests.folders import write
from tests.pipelines import tiny_pipeline
from tests.runs import assert_same_files, pictures, run, step_in


@pytest.fixture
def paths(tmp_path):
    """The flags that both commands take."""
    for style in (styles.ink, styles.neon):
        pictures(tmp_path / "data" / style.__name__, style, 2)
    folders = [f"--data={tmp_path / 'data'}", f"--cache={tmp_path / 'cache'}"]
    return ["--model=demo", "--resolution=64", *folders]


@pytest.fixture
def output(tmp_path):
    return tmp_path / "my.safetensors"


@pytest.fixture
def train(paths, output):
    return ["train", *paths, "--samples=0", "--rank=2", f"--output={output}"]


def test_flags_come_from_a_file_and_later_ones_win(train, output, tmp_path):
    file = tmp_path / "run.txt"
    file.write_text('# Day 1\n--trigger "zorb #1"\r\n--steps 9\n\n--seed=3 --flip', "utf-8-sig")
    main([*train, f"@{file}", "--steps=1"])
    (look,) = load_adapter(output).looks
    used = json.loads(look.metadata["sba.training"])
    assert (look.words, used["steps"], used["seed"], used["flip"]) == ("zorb #1", 1, 3, True)

    file.write_text(r'--data C:\sets\my "C:\my sets"')
    words = ["train", f"@{file}", "--trigger", "@artist"]
    assert with_flag_files(words)[1:] == ["--data", r"C:\sets\my", r"C:\my sets", *words[2:]]
    file.write_text('--steps 1\n--trigger "zorb')
    with pytest.raises(SystemExit, match="run.txt has an open quote in line 2"):
        main(["train", f"@{file}"])


def test_refusals_name_flags_and_evaluate_follows_words(train, paths, output, capsys, caplog):
    main([*train, "--steps=2", "--trigger=zorb"])
    with pytest.raises(SystemExit, match="--batch-size was 1 and is now 2.*--overwrite"):
        main([*train, "--trigger=zorb", "--resume", "--batch-size=2"])

    def loss(*flags):
        capsys.readouterr()
        main(["evaluate", *paths, "--json", *flags])
        return json.loads(capsys.readouterr().out)["loss"]

    assert loss(f"--adapter={output}", "--trigger=zorb") != loss("--trigger=zorb")
    assert "call no look" not in caplog.text
    assert loss(f"--adapter={output}") == loss()
    assert "4 of 4 captions call no look" in caplog.text


@pytest.mark.parametrize("in_the_way", ["my.logs", "my.logs/step-000001-1.png/file"])
def test_logs_that_cannot_be_written_do_not_end_the_run(host, tmp_path, output, in_the_way, caplog):
    write(tmp_path, in_the_way, "")
    console = Console(tmp_path / "my.logs")
    with console.open():
        run(host, pictures(tmp_path / "data"), output, observer=console, steps=1, samples=1)
    assert step_in(output) == 1
    assert caplog.text.count("The logs can't be written") == 1


def test_the_command_survives_a_kill_and_a_closed_terminal(train, output):
    pty = pytest.importorskip("pty")
    command = [sys.executable, "-m", "sba_core", *train, "--steps=200", "--resume"]
    with subprocess.Popen([*command, "--save-every=1"]) as process:
        while process.poll() is None and not (output.exists() and partial_files(output.parent)):
            time.sleep(0.001)
        process.kill()  # most likely in the middle of a save
    killed_at = step_in(output)

    terminal, its_end = pty.openpty()
    with subprocess.Popen(command, stdout=its_end, stderr=its_end) as process:
        os.close(its_end)
        said = b""
        while b"Resuming from step" not in said:
            said += os.read(terminal, 4096)
        os.close(terminal)  # From now on, nothing can be printed.
        process.send_signal(signal.SIGHUP)
    assert killed_at < step_in(output) < 200
    assert not list(output.parent.rglob("*.partial"))
    assert list(output.with_suffix(".logs").glob("events.out.tfevents.*"))


def test_two_processes_equal_one_with_the_doubled_batch(host, train, output, tmp_path):
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    flags = ["--steps=4", "--save-every=2", "--folders-as-bases", "--optimizer=adamw"]
    command = [sys.executable, *launch.split(), "-m", "sba_core", *train, *flags]
    subprocess.run(command, check=True, timeout=300)
    dataset = read_dataset(tmp_path / "data", folders_as_bases=True)
    run(host, dataset, tmp_path / "one.safetensors", steps=4, batch_size=2, optimizer="adamw")
    assert_same_files(tmp_path / "one.safetensors", output, 1e-3)


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """A home folder with a model, pictures, and a LoRA that has more than attention layers."""
    home = tmp_path_factory.mktemp("alice")
    pipeline = tiny_pipeline(home)
    pipeline.save_pretrained(home / "checkpoint")
    pictures(home / "photos", count=1)
    more = {"bundle_emb.zorb.clip_l": torch.ones(1, 16)}
    others = {
        "lora_unet_input_blocks_1_0_in_layers_2": ((2, 16, 3, 3), (16, 2, 1, 1)),
        "lora_te1_text_model_encoder_layers_0_mlp_fc1": ((2, 16), (16, 2)),
    }
    for name, (down, up) in others.items():
        more[f"{name}.lora_down.weight"] = torch.randn(down)
        more[f"{name}.lora_up.weight"] = torch.randn(up)
    write_lora(home / "lora.safetensors", sizes_of(unet_linears(pipeline.unet)), extra=more)
    return home


def train_privately(home, name, *flags):
    paths = {"model": "checkpoint", "data": "photos", "cache": "cache", "output": name}
    given = [f"--{flag}={home / path}" for flag, path in paths.items()]
    main(["train", *given, "--samples=0", *flags])
    return home / name


def test_no_file_holds_a_local_path(private):
    start = f"--start-from={private / 'lora.safetensors'}"
    output = train_privately(private, "a.safetensors", start, "--steps=2", "--save-every=1")
    assert load_adapter(output).metadata["ss_sd_model_name"] == "checkpoint"
    for file in (output, *saves_of(output), output.with_suffix(".sba-state")):
        assert b"alice" not in file.read_bytes()


def test_all_of_a_lora_is_trained_on_and_kept(private):
    start = f"--start-from={private / 'lora.safetensors'}"
    (look,) = load_adapter(train_privately(private, "b.safetensors", start, "--steps=1")).looks
    assert look.layers["input_blocks.1.0.in_layers.2"].down.ndim == 4
    assert any("mlp" in name for name in look.host_part.tensors)

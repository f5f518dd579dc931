"""A ComfyUI that is told to quit while it trains."""

import os
import signal
import time

import pytest

from scripts.environment import comfyui
from scripts.server import install_pack, serving
from tests.runs import pictures, step_in

# Runs ComfyUI in this process, whose id it leaves in a file.
LAUNCHER = """
import os, pathlib, runpy, sys
pathlib.Path("pid").write_text(str(os.getpid()))
sys.argv = sys.argv[1:]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def training(name, steps):
    dataset = {
        "folder": "set",
        "trigger": "",
        "folders_as_bases": False,
        "regularisation": "(none)",
    }
    links = {"model": ["1", 0], "clip": ["1", 1], "vae": ["1", 2], "dataset": ["2", 0]}
    values = {"name": name, "if_exists": "overwrite", "steps": steps, "rank": 1, "bases": 2}
    values |= {"lr": 0, "batch_size": 1, "seed": 0, "settings": ["3", 0]}
    return {
        "1": {"class_type": "LoadSBADemoModel", "inputs": {}},
        "2": {"class_type": "SBADataset", "inputs": dataset},
        "3": {"class_type": "SBATrainingSettings", "inputs": {"resolution": 64, "samples": 0}},
        "4": {"class_type": "TrainSBAAdapter", "inputs": links | values},
    }


def test_the_node_is_cached_until_its_file_is_deleted(server):
    pictures(server.base / "input" / "set", count=1)
    output, prompt = server.base / "models/sba/cached.safetensors", training("cached", 1)
    server.run(prompt)
    written = output.read_bytes()
    server.run(prompt)
    assert output.read_bytes() == written
    output.unlink()
    server.run(prompt)
    assert step_in(output) == 1


@pytest.mark.skipif(os.name == "nt", reason="Windows ends a process that is sent SIGTERM at once")
def test_the_run_saves_and_the_signal_then_ends_the_host(tmp_path):
    install_pack(tmp_path)
    pictures(tmp_path / "input" / "set", count=1)
    flags = ["--cpu", "--use-pytorch-cross-attention"]
    with serving(comfyui(), tmp_path, flags, ["-c", LAUNCHER]) as server:
        pid, log = int((tmp_path / "pid").read_text()), tmp_path / "comfyui.log"
        queued = server.queue(training("long", 300))
        while "300 steps." not in log.read_text(errors="replace"):
            assert not server.request(f"/history/{queued}")
            time.sleep(0.1)
        os.kill(pid, signal.SIGTERM)
        _, status = os.waitpid(pid, 0)
    assert os.waitstatus_to_exitcode(status) == -signal.SIGTERM
    step = step_in(tmp_path / "models/sba/long.safetensors")
    assert f"Stopped and saved at step {step}." in log.read_text(errors="replace")

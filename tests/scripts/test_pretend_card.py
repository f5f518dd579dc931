"""Starts what runs on the pretend card. It patches torch for good, so each gets a process."""

import json
import os
import subprocess
import sys

import numpy as np
from PIL import Image

from scripts.environment import ROOT, comfyui
from scripts.server import as_graph, install_pack, serving

ON_THE_CARD = "-m", "scripts.pretend_card"


def output_of(*module, **environment):
    command = [sys.executable, *ON_THE_CARD, "-m", *module]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-5_000:]
    return result.stdout


def test_the_tests_that_need_a_card_pass_on_it(tmp_path):
    output = output_of("pytest", "-q", "--tb=short", f"--basetemp={tmp_path}", "tests/card")
    summary = output.splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary


def test_the_demo_workflow_runs_in_a_server_with_nvidias_defaults(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    install_pack(tmp_path)
    workflow = json.loads((ROOT / "workflows" / "sba_demo.json").read_bytes())
    with serving(comfyui(), tmp_path, launcher=ON_THE_CARD) as server:
        prompt = as_graph(workflow, server)
        for node in prompt.values():
            for name, value in {"steps": 1, "width": 64, "height": 64}.items():
                if name in node["inputs"]:
                    node["inputs"][name] = value
        pictures = server.pictures(server.run(prompt))

    log = (tmp_path / "comfyui.log").read_text(encoding="utf-8")
    assert "Device: cuda:0" in log and "DynamicVRAM support detected and enabled" in log
    assert pictures and all(np.asarray(Image.open(path)).std() > 5 for path in pictures)


def test_the_benchmarks_for_a_card_run_to_their_ends():
    output = output_of("benchmarks", SBA_REHEARSAL="1")
    assert output.count("Pretend NVIDIA card") >= 3
    assert "GPU ms" in output and "A whole run" in output

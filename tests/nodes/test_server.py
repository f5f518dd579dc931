"""Through the HTTP API of real servers, as a program or a fresh install would use the pack."""

import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from PIL import Image

from sba_core import demo
from scripts import environment
from scripts.environment import ROOT, comfyui
from scripts.server import RunFailed, as_graph, serving
from tests import templates
from tests.runs import pictures

ADAPTER = demo.ADAPTER_FOLDER / "demo_styles.safetensors"
SMALL = {"steps": 2, "width": 64, "height": 64, "resolution": 64, "samples": 0}
MARGIN = 7  # around each picture of a sheet


def small_prompt(template, server, **changes):
    """A template at the least size. Each change goes to every node that has that widget."""
    prompt = as_graph(templates.on_demo_model(template), server)
    for node in prompt.values():
        for name, value in (SMALL | changes).items():
            if not isinstance(node["inputs"].get(name, []), list):  # A wire is a list.
                node["inputs"][name] = value
    return prompt


def saved_picture(server, prompt):
    (path,) = (p for p in server.pictures(server.run(prompt)) if p.parent.name == "output")
    return np.asarray(Image.open(path), float)


def check_sheet(sheet, side):
    """Its first picture is the base model's, and the second shows the adapter."""
    base, adapted = (
        sheet[MARGIN : MARGIN + side, left : left + side] for left in (MARGIN, 2 * MARGIN + side)
    )
    assert base.std() > 5 and np.abs(adapted - base).mean() > 10


def test_the_demo_script_prints_a_sheet_in_which_the_adapter_shows():
    command = [sys.executable, ROOT / "scripts" / "demo"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    check_sheet(np.asarray(Image.open(printed.splitlines()[-1]), float), demo.RESOLUTION)


def test_a_changed_file_is_noticed_with_no_restart(server):
    path = server.base / "models" / "sba" / "changing.safetensors"
    shutil.copy(ADAPTER, path)
    prompt = small_prompt("sba_sdxl_text_to_image", server, adapter_name=path.name)
    server.run(prompt)
    path.write_text("<html>Log in</html>")
    with pytest.raises(RunFailed, match=r"changing.safetensors.*fetch it again"):
        server.run(prompt)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository of its own."""
    folder = tmp_path_factory.mktemp("repository") / "pack"
    left_out = shutil.ignore_patterns(".git", ".*_cache", "__pycache__", "output")
    shutil.copytree(ROOT, folder, ignore=left_out)
    git = ["git", "-C", str(folder), "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "pack"]):
        subprocess.run([*git, *command], check=True)
    return folder


def test_a_clone_under_any_name_works_on_the_oldest_comfyui(repository, tmp_path):
    clone = tmp_path / "custom_nodes" / "My SBA v1.2"
    subprocess.run(["git", "clone", "-q", repository.as_uri(), clone], check=True)
    (tmp_path / "input").mkdir()
    with serving(comfyui(environment.OLDEST), tmp_path, ["--cpu"]) as server:
        check_sheet(saved_picture(server, small_prompt("sba_demo", server)), 64)
        for template in ("sba_mix_loras", "sba_train_demo"):
            assert saved_picture(server, small_prompt(template, server)).std() > 5


def test_an_unpacked_archive_works_and_finds_extra_model_folders(repository, tmp_path):
    archive = tmp_path / "pack.zip"
    subprocess.run(["git", "-C", repository, "archive", "-o", archive, "HEAD"], check=True)
    zipfile.ZipFile(archive).extractall(tmp_path / "custom_nodes" / "comfyui-sba-main")
    (tmp_path / "elsewhere" / "styles").mkdir(parents=True)
    shutil.copy(ADAPTER, tmp_path / "elsewhere" / "styles" / "a.safetensors")
    (tmp_path / "paths.yaml").write_text("mine:\n  sba: elsewhere\n")
    flags = ["--cpu", "--extra-model-paths-config", str(tmp_path / "paths.yaml")]
    with serving(comfyui(), tmp_path, flags) as server:
        prompt = small_prompt("sba_demo", server, adapter_name="styles/a.safetensors")
        check_sheet(saved_picture(server, prompt), 64)
        offered = server.request("/workflow_templates")["comfyui-sba-main"]
        assert sorted(offered) == templates.NAMES


USE_THE_WHEEL = """
import pathlib, runpy, sys, pipelines
from sba_core import demo
from sba_core.integrations.checkpoint_file import MERGES
from sba_core.integrations.diffusers import attach

for file in (demo.UNET_FILE, MERGES):
    assert "site" in file.parts and file.exists()
pipeline = pipelines.tiny_pipeline(pathlib.Path())
pipeline.save_pretrained("model")
sys.argv[1:] = "train --model model --data data --output a.safetensors --cache cache".split()
sys.argv += "--steps 2 --samples 0".split()
try:
    runpy.run_path("site/bin/sba", run_name="__main__")
except SystemExit as ending:
    assert not ending.code
base = pipelines.latents_of(pipeline)
attach(pipeline, "a.safetensors")
assert not base.equal(pipelines.latents_of(pipeline))
"""


def test_pip_installs_a_working_command_and_diffusers_sampling(repository, tmp_path):
    def pip(command, *arguments):
        offline = "--no-deps", "--no-build-isolation", "--no-index"
        subprocess.run(
            [sys.executable, "-m", "pip", "-q", command, *offline, *arguments], check=True
        )

    pip("wheel", "-w", tmp_path, f"git+{repository.as_uri()}")
    (wheel,) = tmp_path.glob("*.whl")
    packed = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in packed if ".dist-info" not in name} == {"sba_core"}
    for licence in (repository / "sba_core").rglob("*LICENSE*"):
        assert licence.relative_to(repository).as_posix() in packed

    site = tmp_path / "site"
    pip("install", "--target", site, wheel)
    shutil.copy(ROOT / "tests" / "pipelines.py", site)
    (site / "use.py").write_text(USE_THE_WHEEL)
    pictures(tmp_path / "data")
    subprocess.run([sys.executable, site / "use.py"], cwd=tmp_path, check=True)

"""Through the HTTP API of real servers, as a program or a fresh install would use the pack."""

import json
import shutil
import subprocess
import sys
import zipfile
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

from sba_core.file_format import load_adapter
from scripts import environment
from scripts.environment import ROOT, comfyui
from scripts.server import RunFailed, as_prompt, serving
from tests.runs import pictures


def workflow(name, server, **changes):
    """`changes` maps node types to new inputs. `loader` replaces the checkpoint loader."""
    prompt = as_prompt(json.loads((ROOT / "workflows" / f"{name}.json").read_bytes()), server)
    for node in prompt.values():
        node["inputs"] |= changes.get(node["class_type"], {})
        if node["class_type"] == "CheckpointLoaderSimple" and "loader" in changes:
            node |= {"class_type": changes["loader"], "inputs": {}}
    return prompt


def training(server, side, **changes):
    pictures(server.base / "input" / "my_pictures", count=2)
    small = {"KSampler": {"steps": 2}, "EmptyLatentImage": {"width": side, "height": side}}
    small["TrainSBAAdapter"] = {
        "steps": 2,
        "lr": 0.01,
        "if_exists": "overwrite",
        "settings": ["s", 0],
    }
    settings = {"class_type": "SBATrainingSettings", "inputs": {"resolution": side, "samples": 0}}
    return workflow("sba_train", server, **small | changes) | {"s": settings}


def saved(server, prompt):
    (path,) = (p for p in server.pictures(server.run(prompt)) if p.parent.name == "output")
    return np.asarray(Image.open(path), float)


def check_sheet(sheet):
    """Six cells in a row: the base and the four bases differ, and "neon" calls up its basis."""
    cells = np.stack([sheet[7:199, 7 + 199 * i : 199 + 199 * i].ravel() for i in range(6)])
    distances = np.abs(cells[:, None] - cells).mean(-1)
    assert distances[1].argsort()[1] == 4
    assert (np.delete(np.delete(distances + 99 * np.eye(6), 1, 0), 1, 1) > 15).all()


def test_the_demo_script_prints_a_sheet_in_which_the_adapter_shows():
    result = subprocess.run(
        [sys.executable, ROOT / "scripts" / "demo"], capture_output=True, text=True, check=True
    )
    check_sheet(np.asarray(Image.open(result.stdout.splitlines()[-1]), float))


def test_the_sdxl_templates_train_an_adapter_and_sample_with_it(server):
    saved(server, training(server, 64, loader="LoadSBADemoModel"))
    assert load_adapter(server.base / "models/sba/my_style.safetensors").metadata["ss_steps"] == "2"

    small = {"KSampler": {"steps": 2}, "EmptyLatentImage": {"width": 64, "height": 64}}
    results = []
    for strength in (1, 0):
        changes = small | {"LoadSBAAdapter": {"strength": strength}, "loader": "LoadSBADemoModel"}
        results.append(saved(server, workflow("sba_sdxl_text_to_image", server, **changes)))
    assert np.abs(results[0] - results[1]).mean() > 0.1


def test_a_changed_file_is_noticed_with_no_restart(server):
    path, quick = server.base / "models/sba/changing.safetensors", {"steps": 1}
    shutil.copy(ROOT / "sba_core/demo/adapters/demo_styles.safetensors", path)
    prompt = workflow(
        "sba_demo", server, LoadSBAAdapter={"adapter_name": path.name}, SBABasisSheet=quick
    )
    server.run(prompt)
    path.write_text("<html>Log in</html>")
    with pytest.raises(RunFailed, match=r"changing.safetensors.*fetch it again"):
        server.run(prompt)
    assert "fetch it again" in server.request(f"/sba/adapter?name={path.name}")["error"]


def test_the_route_reads_only_listed_files(server):
    outside = server.base / "secret.safetensors"
    shutil.copy(ROOT / "sba_core/demo/adapters/demo_styles.safetensors", outside)
    for name in ("../../secret.safetensors", str(outside), "", "\0"):
        assert "is not in models/sba" in server.request(f"/sba/adapter?name={quote(name)}")["error"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository of its own."""
    folder = tmp_path_factory.mktemp("repository") / "pack"
    shutil.copytree(
        ROOT, folder, ignore=shutil.ignore_patterns(".git", ".*_cache", "__pycache__", "output")
    )
    git = ["git", "-C", str(folder), "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "pack"]):
        subprocess.run([*git, *command], check=True)
    return folder


def test_a_clone_under_any_name_works_on_the_oldest_comfyui(repository, tmp_path):
    subprocess.run(
        ["git", "clone", "-q", repository.as_uri(), tmp_path / "custom_nodes" / "My SBA v1.2"],
        check=True,
    )
    (tmp_path / "input").mkdir()
    with serving(comfyui(environment.OLDEST), tmp_path, ["--cpu"]) as server:
        check_sheet(saved(server, workflow("sba_demo", server, SBABasisSheet={"steps": 6})))
        assert saved(server, workflow("sba_mix_loras", server, KSampler={"steps": 2})).std() > 5
        assert saved(server, training(server, 64, loader="LoadSBADemoModel")).std() > 5


def test_an_unpacked_archive_works_and_finds_extra_model_folders(repository, tmp_path):
    subprocess.run(
        ["git", "-C", repository, "archive", "-o", tmp_path / "pack.zip", "HEAD"], check=True
    )
    zipfile.ZipFile(tmp_path / "pack.zip").extractall(
        tmp_path / "custom_nodes" / "comfyui-sba-main"
    )
    (tmp_path / "elsewhere" / "styles").mkdir(parents=True)
    shutil.copy(
        ROOT / "sba_core/demo/adapters/demo_styles.safetensors",
        tmp_path / "elsewhere/styles/a.safetensors",
    )
    (tmp_path / "paths.yaml").write_text("mine:\n  sba: elsewhere\n")
    flags = ["--cpu", "--extra-model-paths-config", str(tmp_path / "paths.yaml")]
    with serving(comfyui(), tmp_path, flags) as server:
        changes = {
            "LoadSBAAdapter": {"adapter_name": "styles/a.safetensors"},
            "SBABasisSheet": {"steps": 6},
        }
        check_sheet(saved(server, workflow("sba_demo", server, **changes)))
        assert len(server.request("/workflow_templates")["comfyui-sba-main"]) == 6


def test_pip_installs_a_working_command_and_diffusers_sampling(repository, tmp_path):
    pip = [sys.executable, "-m", "pip", "-q"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run(
        [*pip, "wheel", *offline, "-w", tmp_path, f"git+{repository.as_uri()}"], check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()} == {
        "sba_core",
        "comfyui_sba-0.1.0.dist-info",
    }
    site = tmp_path / "site"
    subprocess.run([*pip, "install", *offline, "--target", site, wheel], check=True)

    shutil.copy(ROOT / "tests" / "pipelines.py", site)
    (site / "use.py").write_text(
        "import pathlib, runpy, sys, pipelines\n"
        "from sba_core.integrations.diffusers import attach\n"
        "pipeline = pipelines.tiny_pipeline(pathlib.Path())\n"
        "pipeline.save_pretrained('model')\n"
        "sys.argv[1:] = 'train --model model --data data --output a.safetensors'.split()\n"
        "sys.argv += '--steps 2 --cache cache'.split()\n"
        "try: runpy.run_path('site/bin/sba', run_name='__main__')\n"
        "except SystemExit as ending: assert not ending.code\n"
        "base = pipelines.latents_of(pipeline)\n"
        "attach(pipeline, 'a.safetensors')\n"
        "assert not base.equal(pipelines.latents_of(pipeline))\n"
        "from sba_core import demo\n"
        "assert 'site' in demo.UNET_FILE.parts and demo.UNET_FILE.exists()\n"
    )
    pictures(tmp_path / "data")
    subprocess.run([sys.executable, site / "use.py"], cwd=tmp_path, check=True)

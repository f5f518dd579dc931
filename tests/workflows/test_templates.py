import shutil

import pytest
from PIL import Image

from sba_core.demo import ADAPTER_FOLDER, LORA_FOLDER
from scripts.server import as_graph
from tests import templates
from tests.release import RELEASE

SMALL = {"steps": 2, "resolution": 64, "rank": 1, "samples": 0}


@pytest.fixture(scope="module", autouse=True)
def files(server):
    """What the templates for SDXL ask the user to choose."""
    models = server.base / "models"
    for name in ("my_style", "my_other_style"):
        target = models / "sba" / f"{name}.safetensors"
        shutil.copy(ADAPTER_FOLDER / "demo_styles.safetensors", target)
    shutil.copy(LORA_FOLDER / "sba_demo_ink.safetensors", models / "loras" / "my_lora.safetensors")
    plain_folder = RELEASE / "data" / "ink"
    shutil.copytree(plain_folder, server.base / "input" / "my_pictures", dirs_exist_ok=True)


@pytest.mark.parametrize("name", templates.NAMES)
def test_it_has_a_picture_and_its_prompts_are_heard(server, name):
    Image.open(templates.FOLDER / f"{name}.jpg").verify()
    prompt = as_graph(templates.on_demo_model(name), server)
    for node in prompt.values():
        if node["class_type"] == "CLIPTextEncode":
            source = prompt[node["inputs"]["clip"][0]]
            assert source["class_type"] in ("LoadSBAAdapter", "ApplySBAAdapter")
            assert "clip" in source["inputs"]


@pytest.mark.parametrize("name", templates.NAMES)
def test_it_runs_to_a_picture(server, name):
    prompt = as_graph(templates.on_demo_model(name), server)
    changes = SMALL | {"name": f"from {name}"}
    for node in prompt.values():
        for key, value in node["inputs"].items():
            if key in changes and not isinstance(value, list):
                node["inputs"][key] = changes[key]
        if node["class_type"] == "EmptyLatentImage":
            node["inputs"] |= {"width": 128, "height": 64}
    outputs = server.run(prompt)
    for number, node in prompt.items():
        if node["class_type"] in ("SaveImage", "PreviewImage"):
            low, high = Image.open(server.pictures({number: outputs[number]})[0]).getextrema()[0]
            assert low < high
    if name == "sba_save_and_export":
        models = server.base / "models"
        assert (models / "sba" / f"from {name}.safetensors").exists()
        assert len(list((models / "loras").glob(f"from {name}*"))) == 2

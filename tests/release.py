"""What release 0.1.0 made, and how to run its workflows small enough for a test."""

import json
import shutil
from pathlib import Path

from scripts.server import as_graph

RELEASE = Path(__file__).with_name("released") / "0.1.0"
WORKFLOWS = sorted(path.stem for path in (RELEASE / "workflows").glob("*.json"))
SIDE = 64

# The flags of each stopped run, beside --model demo and --data. Each stopped after 4 steps.
SHARED_FLAGS = ["--steps=8", "--rank=1", "--resolution=64", "--samples=0"]
RUNS = {
    "trigger": ["--trigger=sks style"],
    "folders": ["--folders-as-bases"],
    "lora": [f"--start-from={RELEASE / 'loras' / 'plain.safetensors'}"],
    "adaptive": ["--adaptive-rank", "--gate=frequency", "--bases=2"],
}

# Runs on `cluttered_data`, which later releases read in another way.
CLUTTERED_RUNS = {
    "cluttered": ["--trigger=sks style"],
    "cluttered_folders": ["--folders-as-bases"],
}

# CFG is 1 because a later release may change what guidance does with an adapter.
SMALL = {
    "KSampler": {"steps": 3, "cfg": 1},
    "SBABasisSheet": {"steps": 3, "cfg": 1},
    "EmptyLatentImage": {"width": SIDE, "height": SIDE},
    "TrainSBAAdapter": {"name": "resumed", "steps": 8, "rank": 1, "settings": ["settings", 0]},
}


def install_files(base):
    """Puts the files that the workflows name in a ComfyUI's folders."""
    copies = {
        "adapters/trained.safetensors": "sba/my_style.safetensors",
        "adapters/folders.safetensors": "sba/my_other_style.safetensors",
        "loras/plain.safetensors": "loras/my_lora.safetensors",
        "runs/trigger.safetensors": "sba/resumed.safetensors",
        "runs/trigger.sba-state": "sba/resumed.sba-state",
    }
    for source, target in copies.items():
        (base / "models" / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(RELEASE / source, base / "models" / target)
    shutil.copytree(RELEASE / "data", base / "input" / "my_pictures", dirs_exist_ok=True)


def cluttered_data(folder):
    """The release's pictures with a mask, a sample and a kohya `reg` folder among them."""
    shutil.copytree(RELEASE / "data", folder)
    for name in ("ink/000-masklabel.png", "ink/samples/a.png", "reg/3_shape/a.png"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "neon" / "001.png", folder / name)
    return folder


def small_prompt(name, server):
    """A released workflow in the API's form, on the demo model."""
    workflow = json.loads((RELEASE / "workflows" / f"{name}.json").read_bytes())
    prompt = as_graph(workflow, server)
    for node in prompt.values():
        node["inputs"] |= SMALL.get(node["class_type"], {})
        if node["class_type"] == "CheckpointLoaderSimple":
            node |= {"class_type": "LoadSBADemoModel", "inputs": {}}
    settings = {"resolution": SIDE, "samples": 0}
    return prompt | {"settings": {"class_type": "SBATrainingSettings", "inputs": settings}}


def picture_of(prompt, server):
    """The file of the prompt's last picture, or of its sheet."""
    outputs = server.run(prompt)
    for number, node in prompt.items():
        if node["class_type"] in ("SaveImage", "PreviewImage"):
            source = prompt[node["inputs"]["images"][0]]
            if source["class_type"] in ("VAEDecode", "SBABasisSheet"):
                return server.pictures({number: outputs[number]})[0]
    raise LookupError("The workflow shows no picture.")


def layout(schema):
    """A node's widgets, sockets and outputs, in the order in which workflows store them."""
    found = {"widgets": [], "sockets": [], "outputs": schema["output"]}
    for group in ("required", "optional"):
        for name, (kind, *_) in schema["input"].get(group, {}).items():
            widget = isinstance(kind, list) or kind in (
                "INT",
                "FLOAT",
                "STRING",
                "BOOLEAN",
                "COMBO",
            )
            found["widgets" if widget else "sockets"].append(name)
    found["required"] = list(schema["input"]["required"])
    return found

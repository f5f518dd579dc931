"""The pack's templates, made ready to run with no download."""

import json

from scripts.environment import ROOT

FOLDER = ROOT / "workflows"
NAMES = sorted(path.stem for path in FOLDER.glob("*.json"))


def on_demo_model(name):
    """A template, with the demo model where it names SDXL."""
    workflow = json.loads((FOLDER / f"{name}.json").read_bytes())
    for node in workflow["nodes"]:
        if node["type"] == "CheckpointLoaderSimple":
            node |= {"type": "LoadSBADemoModel", "widgets_values": []}
    return workflow

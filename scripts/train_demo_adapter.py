"""Trains the demo's adapter or LoRAs with `sba train`: `python -m scripts.train_demo_adapter`.

On one CPU core the adapter takes ten minutes and the LoRAs three.
"""

import argparse
import tempfile
from pathlib import Path

from sba_core.adapter import Adapter
from sba_core.cli.main import main
from sba_core.demo import ADAPTER_FOLDER, LORA_FOLDER, styles
from sba_core.file_format import load_adapter, save_adapter
from sba_core.lora.export import kohya_tensors
from sba_core.storage import write_tensors

ADAPTER = "--folders-as-bases --rank 16 --steps 1200 --batch-size 8"
LORA = "--bases 1 --activation none --rank 4 --steps 400 --batch-size 4"


def trained(name: str, looks: list[styles.Style], flags: str) -> Adapter:
    with tempfile.TemporaryDirectory() as scratch:
        data, output = Path(scratch, "data"), Path(scratch, f"{name}.safetensors")
        for look in looks:
            styles.write_pictures(data / look.__name__, look, 200)
        paths = "--data", str(data), "--output", str(output), "--cache", str(Path(scratch, "cache"))
        targets = "--targets", "attention+feed_forward+time"
        main(["train", "--model", "demo", *paths, *targets, *flags.split()])
        return load_adapter(output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loras", action="store_true", help="the LoRAs of the mix workflow")
    if parser.parse_args().loras:
        for look in (styles.sunset, styles.ink):
            lora = kohya_tensors(trained("lora", [look], LORA))
            write_tensors(LORA_FOLDER / f"sba_demo_{look.__name__}.safetensors", lora, {})
    else:
        adapter = trained(
            "demo_styles", [styles.candy, styles.ink, styles.neon, styles.sunset], ADAPTER
        )
        save_adapter(adapter, ADAPTER_FOLDER / "demo_styles.safetensors")

"""Trains the demo's looks or LoRAs with `sba train`: `python -m scripts.train_demo_adapter`.

On one CPU core the looks take about eight minutes, and the LoRAs three.
"""

import argparse
import tempfile
from pathlib import Path

from sba_core.cli.main import main
from sba_core.demo import ADAPTER_FOLDER, LORA_FOLDER, looks, styles

SHARED = "--model demo --batch-size 4 --samples 0 --holdout 0"
LOOK = "--rank 8 --targets attention+feed_forward --steps 300"
# A low rate changes less of the picture, which leaves room for another look.
CHARACTER, STYLE = f"{LOOK} --lr 0.005", f"{LOOK} --lr 0.002"
LORA = "--bases 1 --activation none --rank 4 --no-adaptive-rank --steps 400"


def train(data: Path, flags: str) -> str:
    output = str(data.with_suffix(".safetensors"))
    paths = ["--data", str(data), "--output", output, "--cache", str(data.with_name("cache"))]
    main(["train", *paths, *SHARED.split(), *flags.split()])
    return output


def write_adapter(scratch: Path) -> None:
    files = []
    for look in looks.LOOKS:
        data = looks.write_look(scratch / look.__name__, look, 200)
        flags = CHARACTER if look in looks.CHARACTERS else STYLE
        files.append(train(data, f"{flags} --trigger {look.__name__}"))
    output = ADAPTER_FOLDER / "demo_looks.safetensors"
    main(["combine", *files, "--output", str(output), "--overwrite"])


def write_loras(scratch: Path) -> None:
    for style in (styles.sunset, styles.ink):
        adapter = train(styles.write_pictures(scratch / style.__name__, style, 200), LORA)
        output = LORA_FOLDER / f"sba_demo_{style.__name__}.safetensors"
        flags = ["--model", "demo", "--prompt", "a red heart in the meadow", "--overwrite"]
        main(["export", "--adapter", adapter, "--output", str(output), *flags])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loras", action="store_true", help="the LoRAs of the mix workflow")
    write = write_loras if parser.parse_args().loras else write_adapter
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))

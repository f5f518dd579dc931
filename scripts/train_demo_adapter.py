"""Trains the demo's looks with `sba train`: `python -m scripts.train_demo_adapter`.

On one CPU core that takes about eight minutes.
"""

import tempfile
from pathlib import Path

from sba_core.cli.main import main
from sba_core.demo import ADAPTER_FOLDER, looks

SHARED = "--model demo --batch-size 4 --samples 0 --holdout 0"
LOOK = "--rank 8 --targets attention+feed_forward --steps 300"
# A low rate changes less of the picture, which leaves room for another look.
CHARACTER, STYLE = f"{LOOK} --lr 0.005", f"{LOOK} --lr 0.002"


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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(Path(folder))

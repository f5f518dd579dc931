"""Trains the demo adapter with `sba train`: `python -m scripts.train_demo_adapter`."""

import shutil
import tempfile
from pathlib import Path

from sba_core.cli.main import main
from sba_core.demo import ADAPTER_FOLDER, styles

FLAGS = "--folders-as-bases --rank 16 --targets attention+feed_forward+time --steps 1200"
FLAGS += " --batch-size 8 --save-every 200"

with tempfile.TemporaryDirectory() as scratch:
    data, output = Path(scratch, "data"), Path(scratch, "demo_styles.safetensors")
    for style in (styles.candy, styles.ink, styles.neon, styles.sunset):
        styles.write_pictures(data / style.__name__, style, 200)
    paths = "--data", str(data), "--output", str(output), "--cache", str(Path(scratch, "cache"))
    main(["train", "--model", "demo", *paths, *FLAGS.split()])
    ADAPTER_FOLDER.mkdir(exist_ok=True)
    shutil.copy(output, ADAPTER_FOLDER)

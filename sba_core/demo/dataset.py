"""A small training folder for the demo model, drawn when it is first asked for."""

import tempfile
from pathlib import Path

from . import styles

LOOKS = (styles.blueprint, styles.candy)
PICTURES_OF_EACH = 12


def demo_dataset(parent: Path) -> Path:
    """The folder `demo_pictures` in `parent`, with a captioned subfolder for each look."""
    folder = parent / "demo_pictures"
    if not folder.is_dir():
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent) as scratch:  # It appears whole or not at all.
            drawn = Path(scratch, folder.name)
            for style in LOOKS:
                styles.write_pictures(drawn / style.__name__, style, PICTURES_OF_EACH)
            drawn.rename(folder)
    return folder

"""Installs the pretend card, then runs `-m MODULE ...` or `SCRIPT ...` as Python would."""

import runpy
import sys
from importlib import import_module
from pathlib import Path

from . import cuda, dynamic_vram, placement, rules
from .state import card

# These look for a card as they are imported, or compile torch's functions, and must find the truth.
IMPORTED_FIRST = "torch._dynamo", "torchvision", "comfy_kitchen"

sys.modules["triton"] = None  # type: ignore[assignment]
for name in IMPORTED_FIRST:
    import_module(name)
for part in (placement, cuda, dynamic_vram, rules):
    part.install()
card.installed = True

if sys.argv[1] == "-m":
    sys.argv = sys.argv[2:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.argv = sys.argv[1:]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")

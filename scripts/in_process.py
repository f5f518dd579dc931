"""ComfyUI imported into this process, with the pack loaded as the host loads it.

For the tests and benchmarks, which need the tensors that the HTTP API doesn't give.
"""

import asyncio
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from .environment import ROOT, comfyui

# The host's optional files of nodes that are needed here. Loading them all takes seconds.
EXTRAS = ("hooks", "hypertile", "model_advanced", "model_merging", "pag", "sag", "torch_compile",
          "easycache", "dataset", "train", "mask", "clip_sdxl")  # fmt: skip


class Comfy:
    """`comfy.NodeId(input=...)` runs a node, with its defaults for the widgets left out.

    `base` is the folder for its models, inputs and outputs. A process can start ComfyUI only once,
    so a second `Comfy` shares the first one's `base`.
    """

    def __init__(self, base: Path) -> None:
        if "folder_paths" not in sys.modules:
            start(base)
        self.nodes = import_module("nodes")
        self.base = Path(import_module("folder_paths").base_path)
        self.ui: Any = None  # what the last node gave the page to show
        self.ran: set[str] = set()  # the ids of the nodes that have run to their end
        for folder in ("input", "models/loras", "models/checkpoints", "models/sba"):
            (self.base / folder).mkdir(parents=True, exist_ok=True)

    def pack(self, module: str) -> Any:
        """The host loads the pack under its own name, apart from the `sba_core` on the path."""
        root = self.nodes.NODE_CLASS_MAPPINGS["LoadSBAAdapter"].__module__.split(".")[0]
        return import_module(f"{root}.{module}")

    def __getattr__(self, node_id: str) -> Callable[..., Any]:
        if node_id not in self.nodes.NODE_CLASS_MAPPINGS:
            raise AttributeError(node_id)
        return partial(self._run, node_id)

    @torch.inference_mode()
    def _run(self, node_id: str, /, **inputs: Any) -> Any:
        node = self.nodes.NODE_CLASS_MAPPINGS[node_id]
        import_module("folder_paths").filename_list_cache.clear()
        output = getattr(node(), node.FUNCTION)(**widget_defaults(node) | inputs)
        self.ui = getattr(output, "ui", None)
        self.ran.add(node_id)
        return getattr(output, "args", output)


def start(base: Path) -> None:
    """Imports ComfyUI, on the card if there is one, and loads the pack."""
    host = comfyui()
    sys.path.insert(0, str(host))  # ahead of the checkout, whose nodes/ would shadow nodes.py
    own_arguments = sys.argv
    sys.argv = ["main.py", "--base-directory", str(base), "--use-pytorch-cross-attention"]
    if not torch.cuda.is_available():
        sys.argv.append("--cpu")
    import_module("comfy.options").enable_args_parsing()
    import_module("utils.install_util")  # before comfy/ joins the path, with its own utils.py
    nodes = import_module("nodes")
    sys.argv = own_arguments
    import_module("comfy.utils").set_progress_bar_enabled(False)

    (base / "input").mkdir(parents=True, exist_ok=True)
    extras = [host / "comfy_extras" / f"nodes_{name}.py" for name in EXTRAS]
    present = [path for path in extras if path.exists()]  # An older ComfyUI lacks some.
    for path in (*present, ROOT):
        if not asyncio.run(nodes.load_custom_node(str(path))):
            raise ImportError(f"ComfyUI could not load {path}.")


def widget_defaults(node: Any) -> dict[str, Any]:
    """What a fresh node on the canvas would send for its required widgets."""
    defaults = {}
    for name, (kind, *more) in node.INPUT_TYPES()["required"].items():
        options = more[0] if more else {}
        choices = kind if isinstance(kind, list) else options.get("options")
        blank = choices[0] if choices else {"STRING": "", "INT": 0}.get(str(kind))
        default = options.get("default", blank)
        if default is not None:
            defaults[name] = [default] if getattr(node, "INPUT_IS_LIST", False) else default
    return defaults

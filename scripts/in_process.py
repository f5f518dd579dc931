"""ComfyUI imported into this process, with the pack loaded as the host loads it.

For the tests and benchmarks, which need the tensors that the HTTP API doesn't give.
"""

import asyncio
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from .environment import ROOT, comfyui

EXTRAS = ("hooks", "hypertile", "model_advanced", "model_merging", "pag", "sag", "torch_compile",
          "easycache", "dataset", "train", "mask")  # fmt: skip


class Comfy:
    """`comfy.NodeId(input=...)` runs a node, with its defaults for the widgets left out."""

    def __init__(self, base: Path) -> None:
        host = comfyui()
        sys.path.insert(0, str(host))  # ahead of the checkout, whose nodes/ would shadow nodes.py
        argv, cpu = sys.argv, [] if torch.cuda.is_available() else ["--cpu"]
        sys.argv = ["main.py", "--base-directory", str(base), "--use-pytorch-cross-attention", *cpu]
        import_module("comfy.options").enable_args_parsing()
        import_module("utils.install_util")  # before comfy/ joins the path, with its own utils.py
        self.base, self.nodes = base, import_module("nodes")
        sys.argv = argv
        import_module("comfy.utils").set_progress_bar_enabled(False)
        for folder in ("input", "models/loras", "models/checkpoints"):
            (base / folder).mkdir(parents=True, exist_ok=True)
        for path in (*(host / "comfy_extras" / f"nodes_{name}.py" for name in EXTRAS), ROOT):
            if not asyncio.run(self.nodes.load_custom_node(str(path))):
                raise ImportError(f"ComfyUI could not load {path}.")

    def pack(self, module: str) -> Any:
        """The host loads the pack under its own name, apart from the `sba_core` on the path."""
        root = self.nodes.NODE_CLASS_MAPPINGS["LoadSBAAdapter"].__module__.split(".")[0]
        return import_module(f"{root}.{module}")

    def __getattr__(self, node_id: str) -> Any:
        if node_id not in self.nodes.NODE_CLASS_MAPPINGS:
            raise AttributeError(node_id)
        node = self.nodes.NODE_CLASS_MAPPINGS[node_id]

        @torch.inference_mode()
        def run(**inputs: Any) -> Any:
            import_module("folder_paths").filename_list_cache.clear()
            for name, (kind, *more) in node.INPUT_TYPES()["required"].items():
                options = more[0] if more else {}
                choices = kind if isinstance(kind, list) else options.get("options")
                blank = choices[0] if choices else {"STRING": "", "INT": 0}.get(str(kind))
                if name not in inputs and (default := options.get("default", blank)) is not None:
                    inputs[name] = [default] if getattr(node, "INPUT_IS_LIST", False) else default
            output = getattr(node(), node.FUNCTION)(**inputs)
            self.ui = getattr(output, "ui", None)
            return getattr(output, "args", output)

        return run

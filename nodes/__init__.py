"""The ComfyUI nodes, and the only code that imports ComfyUI."""

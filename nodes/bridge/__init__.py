"""All that knows ComfyUI and is not itself a node."""

"""Other hosts than ComfyUI. Each module imports its library, so import only the one you use."""

"""Tools for working on the pack. ComfyUI never imports these."""

"""A pretend NVIDIA card, for running the GPU branches of the pack and its hosts with no GPU.

The CPU does all the arithmetic. Each tensor's storage is marked as lying on the host or on the
card, and CUDA's rules are enforced on the marks. It is blind to memory use, streams, speed, Triton
and the driver. It patches torch for good, so it needs a process of its own:

    python -m scripts.pretend_card -m pytest tests/card
    python -m scripts.pretend_card -m sba_core train --model demo ...
    python -m scripts.pretend_card ComfyUI/main.py
"""

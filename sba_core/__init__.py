"""The Spectral Basis Adapter: `y = W0 x + B SiLU(M(t, c) A x)`. Nothing here needs ComfyUI."""

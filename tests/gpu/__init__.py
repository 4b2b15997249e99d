"""The CUDA path: on the emulated GPU, or with `scripts/test gpu` on this machine's cards."""

"""Sampling, and LoRA's options."""

BROKEN = [
    ("sampling", "flux --sample-every 2", "no effect without --sample-prompt"),
    ("sampling", "flux --sample-prompt cat", "synthetic batches"),
    ("sampling", "diffusion --model tiny-dit --sample-prompt cat", "no pipeline that samples"),
]
ON_FILES = ["sampling-files"]

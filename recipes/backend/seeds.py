"""Randomness that depends on what is drawn, not on which rank draws it, so that losses agree across layouts."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from recipes.spec.seeds import seed_for


def generator_for(*purpose: object, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(seed_for(*purpose))


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the CPU's generator, and a GPU's, for code that takes no generator. Both are restored afterwards."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield

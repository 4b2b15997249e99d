"""The emulator's Python half, which runs inside each process that imports torch."""

from importlib import import_module

import torch

from launchers.emulator.inside import peers, values
from launchers.emulator.machine import setting


def install() -> None:
    torch.cuda._lazy_call(_as_cuda_starts)
    if setting("ALONE"):
        peers.stand_in()


def _as_cuda_starts() -> None:
    values.install(everything=setting("VALUES"))
    # Every form of a kernel takes the same time here, so only the first is worth compiling.
    import_module("torch._inductor.config").triton.autotune_pointwise = False

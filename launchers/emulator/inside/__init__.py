"""The emulator's Python half, which runs inside each process that imports torch."""

import torch

from launchers.emulator.inside import peers, values
from launchers.emulator.machine import setting


def install() -> None:
    torch.cuda._lazy_call(lambda: values.install(everything=setting("VALUES")))  # once the process starts CUDA
    if setting("ALONE"):
        peers.stand_in()

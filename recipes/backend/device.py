"""This rank's device: its GPU, or the CPU."""

import torch
from torch import Tensor


def own_device() -> torch.device:
    return torch.empty(0).cuda().device


def sent(tensor: Tensor) -> Tensor:
    """A tensor of the host, on its way to the device. From memory that is not pinned, the copy would wait for it."""
    return tensor.pin_memory().cuda(non_blocking=True)

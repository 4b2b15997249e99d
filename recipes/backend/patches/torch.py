"""What torch offers only under private names."""

from pathlib import Path

import torch
from torch import Tensor, nn


def weight_behind(tensor: Tensor) -> nn.Parameter | None:
    """The parameter that `tensor` is, or is a view of. A view's base has no public name."""
    weight = tensor if isinstance(tensor, nn.Parameter) else tensor._base
    return weight if isinstance(weight, nn.Parameter) else None


class AllocationHistory:
    """Records CUDA's allocations. torch's manual gives these private functions as the way to do that."""

    def __init__(self, most_entries: int) -> None:
        torch.cuda.memory._record_memory_history(max_entries=most_entries)

    def save_and_stop(self, path: Path) -> None:
        torch.cuda.memory._dump_snapshot(str(path))
        torch.cuda.memory._record_memory_history(enabled=None)

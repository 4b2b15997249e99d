"""Finding an operator's tensors, and reading those of the device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    """The tensors in nested lists. Each operator calls this, and torch's general function is too slow for that."""
    found = []
    for each in values:
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, list | tuple):
            found += tensors_in(each)
    return found


def on_host(tensor: Tensor) -> Tensor:
    """A CPU tensor on the same memory."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    if tensor.numel() and not storage.nbytes():
        raise RuntimeError(f"illegal memory access: a tensor of {tuple(tensor.shape)} whose storage has been freed")
    host = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    alias = empty.set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())  # torch conjugates and negates lazily, by a flag
    torch._C._set_neg(alias, tensor.is_neg())
    return alias

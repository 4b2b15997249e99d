"""This rank's device: its GPU, or the CPU. Its clock, and the host memory that it copies from."""

import mmap
import time
import weakref
from typing import Any

import torch
from torch import Tensor

from recipes.spec.plan import Plan


def own_device() -> torch.device:
    return torch.empty(0).cuda().device


def sent(tensor: Tensor) -> Tensor:
    """A tensor of the host, on its way to the device. From memory that is not pinned, the copy would wait for it."""
    return tensor.pin_memory().cuda(non_blocking=True)


def pinned(count: int, dtype: torch.dtype) -> Tensor:
    """Host memory that the device copies from and to without waiting. torch's own rounds up to a power of two."""
    if not count or not torch.cuda.is_available():
        return torch.empty(count, dtype=dtype, device="cpu")
    # A shared mapping, since forking a loader process would copy private pages that are pinned.
    tensor, runtime = torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize), dtype=dtype), torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
    weakref.finalize(tensor.untyped_storage(), runtime.cudaHostUnregister, tensor.data_ptr()).atexit = False
    return tensor


def to_host(tensor: Tensor) -> Tensor:
    return pinned(tensor.numel(), tensor.dtype).view(tensor.shape).copy_(tensor)


def dtype_of(plan: Plan) -> torch.dtype:
    return torch.float32 if plan.training.precision == "fp32" else torch.bfloat16


class HostEvent:
    """Stands in for a CUDA event on a CPU rank, whose work is synchronous."""

    def __init__(self) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "HostEvent") -> float:
        return 1000 * (end.time - self.time)


def now() -> Any:
    """An event that passes when the device has finished all the work queued so far."""
    if not torch.cuda.is_available():
        return HostEvent()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event

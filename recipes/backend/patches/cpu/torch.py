"""Stands in for `torch.cuda`, and for what NCCL can do and gloo cannot. Apply these before Megatron is imported."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from functools import wraps
from typing import Any

import torch
import torch._dynamo  # it subclasses the real Stream and Event as it loads
from torch import Tensor, distributed
from torch.distributed import ProcessGroup, ProcessGroupGloo, Store, distributed_c10d
from torch.jit._builtins import _register_builtin
from torch.utils._device import _device_constructors

from recipes.backend.patches import Changes, Patch

FACTORIES = ("arange", "as_tensor", "empty", "full", "ones", "rand", "randn", "tensor", "zeros", "zeros_like")


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _idle() -> Callable:
    """A new function that does nothing. torch's compiler refuses one function under several of torch's names."""
    return lambda *args, **kwargs: None


class _Event:
    __init__ = record = wait = synchronize = _nothing

    def query(self) -> bool:
        return True


class _Stream:
    __init__ = wait_stream = wait_event = synchronize = _nothing

    def record_event(self, *args: Any) -> _Event:
        return _Event()


@Patch
def idle_cuda() -> Changes:
    """Megatron calls `torch.cuda` whatever its device. A CPU's work is synchronous, so streams have nothing to do."""
    replacements = {
        "Event": _Event,
        "Stream": _Stream,
        "current_stream": lambda *args: _Stream(),
        "default_stream": lambda *args: _Stream(),
        "stream": lambda stream: nullcontext(),
        "current_device": lambda: 0,
        "set_device": _idle(),
        "synchronize": _idle(),
        # Megatron's RNG tracker swaps the device generator's state in and out.
        "manual_seed": torch.default_generator.manual_seed,
        "get_rng_state": lambda *args, **kwargs: torch.get_rng_state(),
    }
    yield from ((torch.cuda, name, value) for name, value in replacements.items())
    yield torch.cuda.random, "get_rng_state", torch.cuda.get_rng_state
    yield torch.cuda.nvtx, "range_push", _idle()
    yield torch.cuda.nvtx, "range_pop", _idle()
    yield torch.cuda.amp, "autocast", lambda enabled=True, **kwargs: torch.autocast("cpu", enabled=enabled, **kwargs)


def _is_cuda(device: object) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


def _without_cuda(factory: Callable) -> Callable:
    @wraps(factory)
    def make(*args: Any, device: object = None, pin_memory: bool = False, **kwargs: Any) -> Tensor:
        if device is not None and not _is_cuda(device):
            kwargs["device"] = device
        return factory(*args, **kwargs)

    return make


@Patch
def tensors_stay_on_cpu() -> Changes:
    """Megatron asks for its tensors on "cuda". A TorchFunctionMode could not answer: it is off during backward."""
    _device_constructors()  # cached: `with torch.device("meta")` must know the real factories
    for name in FACTORIES:
        factory = _without_cuda(getattr(torch, name))
        _register_builtin(factory, f"aten::{name}")  # for TorchScript
        yield torch, name, factory
    move = Tensor.to

    def to(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args and _is_cuda(args[0]):
            args = (self.device, *args[1:])
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = self.device
        return move(self, *args, **kwargs)

    yield Tensor, "to", to
    yield Tensor, "new_empty", _without_cuda(Tensor.new_empty)
    yield Tensor, "record_stream", _idle()
    for owner, name in ((Tensor, "cuda"), (Tensor, "pin_memory"), (torch.nn.Module, "cuda")):
        yield owner, name, lambda self, *args, **kwargs: self


@Patch
def cuda_type_names() -> Changes:
    """Megatron's optimizer compares the name of a tensor's type with "torch.cuda.FloatTensor"."""
    type_of = Tensor.type

    def type(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        found = type_of(self, *args, **kwargs)
        return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found

    yield Tensor, "type", type


class _SingleThreadedGloo(ProcessGroupGloo):
    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta, **unused: Any) -> None:
        # Its new threads inherit this. Woken, gloo's reader would preempt the holder of its lock, and spin for a tick.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        interface = os.getenv("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        options = self._Options()
        options._devices = [self.create_device(interface=interface) if interface else self.create_default_device()]
        options._threads, options._timeout = 1, timeout
        super().__init__(store, rank, size, options)


@Patch
def one_gloo_thread() -> Changes:
    """A group has two threads by default. Both write the name of the last collective to one string without a lock
    (`ProcessGroupGloo::runLoop`), which can corrupt the heap when FSDP keeps many gathers in flight."""
    yield distributed_c10d, "ProcessGroupGloo", _SingleThreadedGloo


def _all_gather(outputs: list[Tensor], tensor: Tensor, group: ProcessGroup) -> None:
    outputs[group.rank()].copy_(tensor)
    for rank, output in enumerate(outputs):
        distributed.broadcast(output, group=group, group_src=rank)


def _reduce_scatter(output: Tensor, pieces: list[Tensor], group: ProcessGroup) -> None:
    total = torch.cat(pieces)
    distributed.all_reduce(total, group=group)
    output.copy_(total.split([len(piece) for piece in pieces])[group.rank()])


@Patch
def unequal_pieces() -> Changes:
    """Experts under tensor parallelism exchange unequal numbers of tokens, and gloo takes only equal pieces."""
    gloos_gather, gloos_scatter = distributed.all_gather, distributed.reduce_scatter

    def are_equal(pieces: list[Tensor]) -> bool:
        return len({piece.shape for piece in pieces}) == 1

    def all_gather(pieces: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        return (gloos_gather if are_equal(pieces) else _all_gather)(pieces, *args, **kwargs)

    def reduce_scatter(output: Tensor, pieces: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        return (gloos_scatter if are_equal(pieces) else _reduce_scatter)(output, pieces, *args, **kwargs)

    yield distributed, "all_gather", all_gather
    yield distributed, "reduce_scatter", reduce_scatter


ALL = (idle_cuda, tensors_stay_on_cpu, cuda_type_names, one_gloo_thread, unequal_pieces)

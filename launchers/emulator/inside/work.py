"""Logs the kernels of a step, with their FLOPs and the bytes that they read and write.

The library logs events and collectives to the same file. timeline.py describes its lines.
"""

import ctypes
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from itertools import pairwise
from math import inf, prod
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, distributed

from launchers.emulator.inside.counters import launches
from launchers.emulator.inside.tensors import on_host, tensors_in

# Matrix products, with the place of the first matrix among their arguments.
PRODUCTS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "_grouped_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}
ATTENTION = re.compile(r"(cudnn|flash|efficient)_attention")
ONLY_WRITE = re.compile(r"(_foreach_)?(copy|fill|zero|normal|uniform|random|bernoulli)_$")
PICK_ROWS = ("index", "index_select", "gather")  # these read no more of a tensor than they write
_library = ctypes.CDLL(None)


class _Log:
    is_open = False
    counted = 0  # the launches of the kernels that have been logged
    emulating = 0.0  # the seconds that the host has spent on what a real GPU would not need


@contextmanager
def logged(path: Path) -> Iterator[None]:
    """Log all that is queued on the device in here."""
    autotuner = import_module("torch._inductor.runtime.triton_heuristics").CachingAutotuner
    _library.emulator_log_to(os.fsencode(path))
    _Log.is_open, _Log.emulating, started = True, 0.0, time.perf_counter()
    try:
        with mock.patch.object(autotuner, "run", _logging(autotuner.run)):
            yield
        _write("host", time.perf_counter() - started - _Log.emulating)
        for group, backend in _communicators():
            _write("group", backend._comm_ptr(), *distributed.get_process_group_ranks(group))
    finally:
        _Log.is_open = False
        _library.emulator_log_to(None)


def emulating(since: float) -> None:
    """Take the time since then off the host's own."""
    _Log.emulating += time.perf_counter() - since


def run_operator(operator: Any, run: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run one of torch's operators. It is logged if it launches a kernel itself, and not only through others."""
    if not _Log.is_open:
        return run(*args, **kwargs)
    before = launches() - _Log.counted
    result = run(*args, **kwargs)
    started = time.perf_counter()
    if count := launches() - _Log.counted - before:
        _Log.counted += count
        name, schema = operator.overloadpacket.__name__, operator._schema.arguments
        given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
        written = tensors_in([given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write])
        read = tensors_in([value for key, value in given.items() if key != "out"])
        read = read[len(written) :] if ONLY_WRITE.match(name) else read
        written = written or tensors_in([result])
        most = sum(map(_bytes, written)) if name in PICK_ROWS else inf
        kind, flops = _arithmetic(name, given, written)
        moved = sum(min(_bytes(each), most) for each in read if each.is_cuda)
        moved += sum(_bytes(each) for each in written if each.is_cuda)
        is_transfer = name == "copy_" and not all(each.is_cuda for each in read + written)
        _write("kernel", _stream(), name, "transfer" if is_transfer else kind, flops, moved, count)
    emulating(started)
    return result


def _arithmetic(name: str, given: dict[str, Any], results: list[Tensor]) -> tuple[str, int]:
    """The kind of a kernel, and the FLOPs of its products."""
    if name in PRODUCTS:
        left, right = list(given.values())[PRODUCTS[name] :][:2]
        # Each value of the left matrix meets one row of the right one, also where they are grouped.
        return {1: "fp8", 2: "bf16"}.get(left.element_size(), "fp32"), 2 * left.numel() * right.shape[-1]
    if name in ("cudnn_convolution", "convolution_backward"):
        output, passes = given.get("grad_output", results[0]), sum(given.get("output_mask", [1])[:2])
        flops = 2 * passes * output.numel() * prod(given["weight"].shape[1:])
        return "bf16" if output.element_size() == 2 else "fp32", flops
    if kernel := ATTENTION.search(name):
        # Forward has two products. Backward has four, and makes the scores again.
        return kernel[1], 2 * (5 if "backward" in name else 2) * _scores(name, given) * given["query"].shape[-1]
    return "other", 0


def _scores(name: str, given: dict[str, Any]) -> int:
    """The scores of all heads. A causal kernel skips those that are masked."""
    query, key = given["query"], given["key"]
    if query.ndim == 3:  # samples of any lengths, one after another
        lengths = [end - start for start, end in pairwise(on_host(given["cum_seq_q"]).tolist())]
        shapes, heads = [(count, count) for count in lengths], query.shape[1]
    else:
        tokens, by_head = (1, 2) if name.startswith("_flash") else (2, 1)
        shapes, heads = [(query.shape[tokens], key.shape[tokens])], len(query) * query.shape[by_head]
    return heads * sum(queries * keys - (queries**2 // 2 if given.get("is_causal") else 0) for queries, keys in shapes)


def _logging(run: Callable) -> Callable:
    """For the kernels that torch's compiler has generated."""

    def run_and_log(kernel: Any, *args: Any, stream: int, **options: Any) -> Any:
        started = time.perf_counter()
        given = dict(zip(kernel.triton_meta["signature"], args, strict=False))
        sizes = [value for name, value in given.items() if name.endswith("numel")]
        # A load or a store touches one value at each point of the kernel's grid, which may be part of a tensor.
        moved = sum(
            min(_bytes(tensor), count * (prod(sizes) if sizes else inf) * tensor.element_size())
            for name, tensor in given.items()
            if isinstance(tensor, Tensor)
            for count in _accesses(kernel.fn.src, name)
        )
        _write("kernel", stream, kernel.inductor_meta["kernel_name"], "other", 0, moved, 1)
        _Log.counted += 1
        emulating(started)
        return run(kernel, *args, stream=stream, **options)

    return run_and_log


@cache
def _accesses(source: str, pointer: str) -> list[int]:
    """How often a kernel's source loads from a pointer, and stores to it. A count of zero is left out."""
    count = partial(re.findall, string=source)
    return [*filter(None, (len(count(rf"tl\.({verb})\({pointer}\b")) for verb in ("load", "store|atomic_add")))]


def _bytes(tensor: Tensor) -> int:
    """An expanded axis takes no memory."""
    return tensor.element_size() * prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)


def _communicators() -> Iterator[tuple[Any, Any]]:
    for group in list(distributed.distributed_c10d._world.pg_map):
        if "nccl" in distributed.get_backend_config(group):
            yield group, group._get_backend(torch.device("cuda"))


def _stream() -> int:
    return torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())


def _write(*words: object) -> None:
    _library.emulator_log_line(" ".join(map(str, words)).encode())

"""Megatron's registration of user buffers with NCCL."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from inspect import signature
from typing import Any

import torch
from megatron.core import nccl_allocator
from torch.distributed import ProcessGroup

from recipes.backend.patches import Changes, Patch

registered_groups: set[ProcessGroup] = set()


@contextmanager
def _registered(pool: Any, group: ProcessGroup | None = None, groups: Sequence[ProcessGroup] = ()) -> Iterator[None]:
    """Allocate from `pool`, and then register all of it with each group."""
    device, groups = torch.device("cuda", torch.cuda.current_device()), [group] if group else groups
    for each in groups:
        if each not in registered_groups:
            torch.distributed.barrier(each, device_ids=[device.index])  # a group's first collective connects it
        with suppress(RuntimeError):  # this pool may be new to it
            each._get_backend(device).deregister_mem_pool(pool)
    with torch.cuda.use_mem_pool(pool):
        yield
    for each in groups:
        try:
            each._get_backend(device).register_mem_pool(pool)
        except RuntimeError as error:
            raise RuntimeError(f"NCCL cannot register user buffers here, so drop --nccl-ub: {error}") from error
        registered_groups.add(each)


@Patch
def register_or_fail() -> Changes:
    """Without FSDP, Megatron registers its buffers before the group has connected. It prints the error, and goes on."""
    for name in ("nccl_mem", "MultiGroupMemPoolAllocator"):
        yield nccl_allocator, name, _registered


def can_register_symmetrically() -> bool:
    """Megatron asks for symmetric memory through an argument that newer torch no longer has, and then raises."""
    return bool({"symmetric", "symm_mem"} & set(signature(torch.cuda.MemPool).parameters))

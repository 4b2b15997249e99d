"""Megatron's registration of user buffers with NCCL."""

import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from inspect import signature
from pathlib import Path
from typing import Any

import psutil
import torch
from megatron.core import nccl_allocator
from torch.distributed import ProcessGroup

from recipes.backend.patches import Changes, Patch
from recipes.checks.toolchain import compiler_of

ALLOCATOR = Path(__file__).with_name("nccl_allocator.c")
registered_groups: set[ProcessGroup] = set()


@contextmanager
def _registered(pool: Any, group: ProcessGroup | None = None, groups: Sequence[ProcessGroup] = ()) -> Iterator[None]:
    """Allocate from `pool`, and then register all of it with each group."""
    device, groups = torch.device("cuda", torch.cuda.current_device()), [group] if group else groups
    for each in groups:
        if each not in registered_groups:
            each._get_backend(device).allreduce([torch.zeros(1, device=device)]).wait()  # which connects the group
        with suppress(RuntimeError):  # this pool may be new to it
            each._get_backend(device).deregister_mem_pool(pool)
    with torch.cuda.use_mem_pool(pool):
        yield
    for each in groups:
        try:
            each._get_backend(device).register_mem_pool(pool, **pool.registration)
        except RuntimeError as error:
            raise RuntimeError(f"NCCL cannot register user buffers here, so drop --nccl-ub: {error}") from error
        registered_groups.add(each)


@Patch
def register_or_fail() -> Changes:
    """Without FSDP, Megatron registers its buffers before the group has connected. It prints the error, and goes on."""
    for name in ("nccl_mem", "MultiGroupMemPoolAllocator"):
        yield nccl_allocator, name, _registered


@Patch
def allocator_without_headers() -> Changes:
    """Megatron's allocator is a C++ extension. Its build needs CUDA's headers, writes into Megatron's own package, and
    links with -lnccl, which pip's NCCL cannot serve. torch has one built in, but only for GPUs that can multicast."""

    def provide() -> None:
        nccl_allocator._allocator = _allocator().allocator()

    yield nccl_allocator, "_build_nccl_allocator", provide


@cache
def _allocator() -> Any:
    """The same in a few lines of C, linked with the NCCL that torch has loaded."""
    nccl = next(each.path for each in psutil.Process().memory_maps() if "/libnccl.so" in each.path)
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/allocator.so"
        command = [str(compiler_of("CC")), "-Wall", "-Werror", "-shared", "-fPIC", "-o", library, str(ALLOCATOR), nccl]
        subprocess.run(command, check=True)
        return torch.cuda.memory.CUDAPluggableAllocator(library, "allocate", "release")


@Patch
def symmetric_pools() -> Changes:
    """Megatron asks for symmetric memory as it makes a pool. Newer torch is asked as the pool is registered."""
    create = nccl_allocator.create_nccl_mem_pool

    def create_pool(symmetric: bool = False) -> Any:
        is_older = {"symmetric", "symm_mem"} & set(signature(torch.cuda.MemPool).parameters)
        pool = create(symmetric and bool(is_older))
        pool.registration = {"symm": True} if symmetric and not is_older else {}
        return pool

    yield nccl_allocator, "create_nccl_mem_pool", create_pool

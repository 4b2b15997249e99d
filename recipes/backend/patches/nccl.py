"""Megatron's registration of user buffers with NCCL."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from inspect import signature
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
from megatron.core import nccl_allocator
from torch.distributed import ProcessGroup
from torch.utils import cpp_extension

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


@Patch
def allocator_without_a_build() -> Changes:
    """Megatron compiles an allocator into its own package, which may be read-only, and links it with -lnccl, which
    pip's NCCL cannot serve. torch has the same allocator built in, but gives it only to GPUs that can multicast."""
    build = nccl_allocator._build_nccl_allocator

    def provide() -> None:
        backend = torch.distributed.group.WORLD._get_backend(torch.device("cuda", torch.cuda.current_device()))
        try:
            nccl_allocator._allocator = backend.mem_allocator
        except RuntimeError:
            _in_a_temporary_folder(build)

    yield nccl_allocator, "_build_nccl_allocator", provide


def _in_a_temporary_folder(build: Callable[[], None]) -> None:
    """Run Megatron's build against the NCCL that torch has loaded."""
    loaded = next(Path(each.path) for each in psutil.Process().memory_maps() if "/libnccl.so" in each.path)
    load = cpp_extension.load_inline
    flags = {"extra_ldflags": [str(loaded)], "extra_include_paths": [str(loaded.parents[1] / "include")]}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(nccl_allocator, "__file__", f"{folder}/allocator.py"),
        mock.patch.object(cpp_extension, "load_inline", lambda **options: load(**options | flags)),
    ):
        build()


def can_register_symmetrically() -> bool:
    """Megatron asks for symmetric memory through an argument that newer torch no longer has, and then raises."""
    return bool({"symmetric", "symm_mem"} & set(signature(torch.cuda.MemPool).parameters))

"""The places where Megatron assumes a GPU without going through `torch.cuda`."""

import logging
from contextlib import nullcontext
from typing import Any

import torch
from megatron.core import nccl_allocator
from megatron.core.pipeline_parallel import p2p_communication
from megatron.core.tensor_parallel import random
from megatron.core.transformer.moe import token_dispatcher
from torch.distributed import DeviceMesh

from recipes.backend.patches import Changes, Patch


@Patch
def cpu_random_state() -> Changes:
    """The RNG tracker sets the state of a CUDA generator directly. It warns at each use of the CPU's, its own here."""
    yield logging.getLogger(random.__name__), "disabled", True
    yield random, "_set_cuda_rng_state", lambda state, *args, **kwargs: torch.set_rng_state(state)


@Patch
def cpu_device_mesh() -> Changes:
    """FSDP asks for a mesh of "cuda" devices."""
    from_group = DeviceMesh.from_group

    def on_cpu(group: Any, device_type: str, *args: Any, **kwargs: Any) -> DeviceMesh:
        return from_group(group, "cpu", *args, **kwargs)

    yield DeviceMesh, "from_group", staticmethod(on_cpu)


@Patch
def split_sizes_as_numpy() -> Changes:
    """Only tensors that had to leave a GPU are converted, and all-to-all takes no tensor for its split sizes."""

    def to_host(tensor: Any, as_numpy: bool = False, **unused: Any) -> Any:
        return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor

    yield token_dispatcher, "maybe_move_tensor_to_cpu", to_host


@Patch
def sends_keep_their_memory() -> Changes:
    """The pipeline frees an output as soon as its send has started. NCCL keeps the memory, and gloo does not."""
    send = p2p_communication._p2p_ops

    def send_aliases(**options: Any) -> Any:
        names = ("tensor_send_prev", "tensor_send_next")
        return send(**options | {name: options[name].detach() for name in names if options[name] is not None})

    yield p2p_communication, "_p2p_ops", send_aliases


@Patch
def unregistered_user_buffers() -> Changes:
    """User buffers need NCCL's allocator. Here they are laid out as they would be, and nothing registers them."""
    for name in ("init", "create_nccl_mem_pool"):
        yield nccl_allocator, name, lambda *args, **kwargs: None
    for name in ("nccl_mem", "MultiGroupMemPoolAllocator"):
        yield nccl_allocator, name, lambda *args, **kwargs: nullcontext()


ALL = (cpu_random_state, cpu_device_mesh, split_sizes_as_numpy, sends_keep_their_memory, unregistered_user_buffers)

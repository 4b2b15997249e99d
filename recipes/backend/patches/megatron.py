"""megatron-core, but for its FSDP."""

import sys
from inspect import signature
from typing import Any

import torch
from megatron.core import nccl_allocator
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.transformer.moe import moe_utils
from torch import nn

from recipes.backend.layers import STAND_INS
from recipes.backend.patches import Changes, Patch


@Patch
def local_layers() -> Changes:
    """NeMo's layer specs name Transformer Engine's classes, with no way to ask for others.

    This rebinds the names where they have been imported already. Later imports then find the stand-ins.
    """
    yield from ((gpt_layer_specs, name, STAND_INS[name]) for name in ("TESpecProvider", "TENorm"))
    for name, module in list(sys.modules.items()):
        if module is not None and name.startswith(("megatron.core.", "nemo.")):
            yield from ((module, key, value) for key, value in STAND_INS.items() if key in vars(module))


@Patch
def router_without_transformer_engine() -> Changes:
    """The router tests a name that is undefined without Transformer Engine."""
    yield moe_utils, "te_general_gemm", None


def fuse_adam(optimizer: Any) -> None:
    """Without Transformer Engine or Apex, Megatron falls back on torch's AdamW, and not on its fused kernel."""
    for group in optimizer.param_groups:
        if "fused" in group:
            group["fused"] = True


def start_of_share(optimizer: DistributedOptimizer, parameter: nn.Parameter) -> int:
    """Where this rank's part of a flattened parameter starts. The optimizer tells only through a private method."""
    return optimizer._get_model_param_range_map(parameter)["param"].start


def can_register_symmetrically() -> bool:
    """Megatron asks for symmetric memory through an argument that newer torch no longer has, and then raises."""
    return bool({"symmetric", "symm_mem"} & set(signature(torch.cuda.MemPool).parameters))


def has_nccl_allocator() -> bool:
    """Whether user buffers come from NCCL's allocator. Megatron keeps that in a private variable."""
    return nccl_allocator._allocator is not None

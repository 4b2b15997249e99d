"""What took effect, read from the live Megatron objects and never from the recipe."""

import os
import re
from collections import Counter
from contextlib import suppress
from typing import Any

import lightning.pytorch as pl
import torch
from megatron.core import parallel_state
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer import FixedPoolAllocator
from megatron.core.distributed.fsdp.src.megatron_fsdp.utils import get_global_memory_buffer
from megatron.core.num_microbatches_calculator import get_current_global_batch_size, get_micro_batch_size
from megatron.core.optimizer import DistributedOptimizer

from recipes.backend.callbacks.steps import StepRecorder
from recipes.backend.callbacks.writer import resident_peak
from recipes.backend.kernels.quantized import PACKED
from recipes.backend.optim.shares import unchained
from recipes.backend.patches.megatron import has_captured_graphs
from recipes.backend.patches.nccl import registered_groups

NAMES = {torch.bfloat16: "bf16", torch.float32: "fp32"}


class EffectiveReader(pl.Callback):
    """Reads what took effect from the live objects, and stores it in `effective` when training ends."""

    effective: dict[str, Any]

    def __init__(self, recorder: StepRecorder) -> None:
        self.recorder = recorder

    def on_train_end(self, trainer: pl.Trainer, *args: Any) -> None:
        chunks = list(trainer.strategy.megatron_parallel)
        wrapper, optimizer = chunks[0].module, trainer.optimizers[0].mcore_optimizer
        is_fsdp = isinstance(wrapper, FullyShardedDataParallel)
        pool, index = (
            (_pool(wrapper, chunks[0].block_types), wrapper.megatron_fsdp_dist_index) if is_fsdp else (None, None)
        )
        weights = wrapper.param_and_grad_buffer.params if is_fsdp else list(wrapper.parameters())
        decoder = chunks[0].towers[-1].root.config
        layers = {type(module).__module__.rpartition(".")[2] for module in wrapper.modules()}
        is_fp8 = decoder.fp8 or any(hasattr(module, "is_float8") for module in wrapper.modules())
        by_rank: list[Any] = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(by_rank, self.recorder.summary() | {"peak_bytes": _peak_bytes()})
        self.effective = {
            "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
            "backend": torch.distributed.get_backend(),
            "ranks": torch.distributed.get_world_size(),
            "precision": "fp8" if is_fp8 else NAMES[weights[0].dtype],
            "cuda_graphs": any(map(has_captured_graphs, wrapper.modules())),
            "compiled_fraction": _compiled_fraction(chunks),
            "grad_precision": NAMES[_gradient_type(wrapper)],
            "overlap_grad_reduce": wrapper.ddp_config.overlap_grad_reduce,
            "overlap_param_gather": wrapper.ddp_config.overlap_param_gather,
            "transformer_engine": "transformer_engine" in layers,
            "fsdp": is_fsdp and wrapper.module.data_parallel_sharding_strategy == "optim_grads_params",
            "fsdp_shard_size": index.get_fsdp_group().size() if index and index.use_hybrid_fsdp else None,
            "fsdp_double_buffer": pool is not None,
            "allocator": type(wrapper.param_and_grad_buffer.weight_alloc).__name__ if is_fsdp else None,
            **(pool or {"pool_bytes": 0, "pooled_blocks": [], "pooled_fraction": 0.0}),
            "nccl_ub": bool(registered_groups),
            "distributed_optimizer": all(isinstance(each, DistributedOptimizer) for each in unchained(optimizer)),
            "optimizer": optimizer.owner.rule.name,
            "offload_optimizer": optimizer.owner.offloads,
            "dp": parallel_state.get_data_parallel_world_size(),
            "tp": parallel_state.get_tensor_model_parallel_world_size(),
            "pp": parallel_state.get_pipeline_model_parallel_world_size(),
            "vp": len(chunks),
            "cp": parallel_state.get_context_parallel_world_size(),
            "ep": parallel_state.get_expert_model_parallel_world_size(),
            "sequence_parallel": any(getattr(weight, "sequence_parallel", False) for weight in weights),
            "micro_batch_size": get_micro_batch_size(),
            "global_batch_size": get_current_global_batch_size(),
            "towers": _towers(chunks),
            "peak_bytes": max(rank["peak_bytes"] for rank in by_rank),
            "by_rank": by_rank,
        }


def _peak_bytes() -> int:
    """This rank's GPU memory, with what CUDA and NCCL hold beside torch; or its resident memory."""
    if not torch.cuda.is_available():
        return resident_peak()
    return _held_now() - torch.cuda.memory_reserved() + torch.cuda.max_memory_reserved()


def _held_now() -> int:
    """Other programs may use the card too. They count only where the driver does not list this process."""
    with suppress(Exception):  # no such library, or a device that does not tell
        if own := re.search(rf"process +{os.getpid()} uses +([\d.]+) MB", torch.cuda.list_gpu_processes()):
            return round(float(own[1]) * 2**20)
    free, total = torch.cuda.mem_get_info()
    return total - free


def _gradient_type(wrapper: Any) -> torch.dtype:
    if isinstance(wrapper, FullyShardedDataParallel):
        groups = wrapper.param_and_grad_buffer.parameter_groups
        return next(group.main_grad_buffer.dtype for group in groups if group.main_grad_buffer)
    return wrapper.buffers[0].grad_dtype


def _compiled_fraction(chunks: list[Any]) -> float:
    """The share of the blocks' parameters, on all ranks, whose last pass ran compiled."""
    counts = [0, 0]
    for tower in (tower for chunk in chunks for tower in chunk.towers):
        compiled = {
            weight for part, each in tower.compiled.items() if each.ran_compiled for weight in part.parameters()
        }
        for weight in (weight for block in tower.blocks for weight in block.parameters()):
            counts[weight in compiled] += weight.numel()
    totals = torch.tensor(counts, device=torch.cuda.current_device())
    torch.distributed.all_reduce(totals)
    eager, compiled = totals.tolist()
    return compiled / (eager + compiled)


def _towers(chunks: list[Any]) -> dict[str, dict[str, int]]:
    totals: dict[str, Counter[str]] = {}
    for tower in (tower for chunk in chunks for tower in chunk.towers):
        trained = sum(weight.numel() for weight in tower.root.parameters() if weight.requires_grad)
        managed = {"recomputed_blocks": len(tower.recomputed), "offloaded_blocks": len(tower.offloaded)}
        managed |= {
            "swapped_blocks": len(tower.swapped),
            "quantized_matrices": sum(name.endswith(PACKED) for name, _ in tower.root.named_parameters()),
        }
        counts = {"blocks": len(tower.blocks), **managed, "trained_parameters": trained}
        totals.setdefault(tower.name, Counter()).update(counts)
    return {name: dict(counts) for name, counts in totals.items()}


def _pool(wrapper: FullyShardedDataParallel, block_types: Any) -> dict[str, Any] | None:
    buffer = wrapper.param_and_grad_buffer
    if not isinstance(buffer.weight_alloc, FixedPoolAllocator):
        return None
    # FSDP numbers its units in the order of the module tree.
    unit_types = tuple(wrapper.fsdp_unit_modules)
    units = [(name, module) for name, module in buffer.module.module.named_modules() if isinstance(module, unit_types)]
    sizes = {name: sum(map(torch.numel, each.parameters())) for name, each in units if isinstance(each, block_types)}
    pooled = [name for unit in buffer.weight_alloc.fsdp_double_buffer_units if (name := units[unit][0]) in sizes]
    prefixes = (buffer.weight_alloc.name, buffer.main_grad_alloc.name)
    slots = [slot for (name, _), slot in get_global_memory_buffer().buffer.items() if name.startswith(prefixes)]
    if not slots:  # with one replica, nothing is gathered
        return None
    return {
        "pool_bytes": sum(slot.nbytes for slot in slots),
        "pooled_blocks": pooled,
        "pooled_fraction": sum(sizes[name] for name in pooled) / sum(sizes.values()),
    }

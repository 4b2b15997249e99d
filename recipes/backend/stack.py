"""Loads Megatron. CPU ranks and GPUs import and patch in the same order, and CPU ranks only add their adaptation."""

import os
import sys
from importlib import import_module

from recipes.checks.installed import stack_faults
from recipes.spec.faults import RecipeError, refusal
from recipes.spec.plan import Plan

_on_cpu: bool | None = None  # None until loaded
_library: str | None = None  # whose layers this process builds; None until chosen


def load(cpu: bool) -> None:
    """Import Megatron and apply the patches, once.

    The CPU adaptation changes torch for the rest of the process, so a process cannot go back to GPUs.
    """
    global _on_cpu
    if _on_cpu or _on_cpu == cpu:
        return
    if faults := stack_faults():
        raise RecipeError(faults)
    if cpu:
        _adapt_torch_to_cpu()
    if _on_cpu is None:
        _import_and_patch()
    if cpu:
        from recipes.backend.patches.cpu.megatron import ALL

        for patch in ALL:
            patch.apply()
    _on_cpu = cpu


def patch_imports() -> None:
    """For a process that uses transformers or diffusers. `load` calls this too."""
    from recipes.backend.patches import imports

    imports.import_on_demand.apply()
    imports.no_kernel_downloads.apply()
    imports.no_cuda_on_import.apply()


def _import_and_patch() -> None:
    from recipes.backend.patches import megatron_import

    patch_imports()
    if "megatron.core" in sys.modules:  # a user's script has imported it
        megatron_import.uncompile_helpers.apply()
    with megatron_import.no_extension_build, megatron_import.no_fused_helpers:
        import_module("megatron.core")
    from recipes.backend import fsdp
    from recipes.backend.kernels.column_linear import column_linear
    from recipes.backend.kernels.linear import linear
    from recipes.backend.patches import lightning, lone_groups, megatron, megatron_tp, nccl, nemo, torch

    patches = [
        nemo.wrapping_in(fsdp.BlockwiseFSDP),
        nemo.wait_around_wrapping,
        nemo.steps_without_modelopt,
        nemo.reduce_on_every_stage,
        lightning.state_stays_on_the_device,
        torch.gradients_of_compiled_functions,
        nccl.register_or_fail,
        nccl.symmetric_pools,
        nccl.allocator_without_headers,
        lone_groups.no_communicators_for_one_rank,
        megatron.torch_adam,
        megatron.dispatcher_without_a_graph,
        megatron.recompute_ends_at_the_experts,
        megatron.fused_l2_norm,
        megatron.gather_before_blocks,
        megatron.plain_linears(linear),
        megatron_tp.traceable_tensor_parallel(linear, column_linear),
        megatron.rotation_without_copies,
        megatron.traceable_balance_loss,
    ]
    for patch in patches:
        patch.apply()
    torch.one_layout_for_cudnn_gradients()


def choose_layers(library: str | None) -> None:
    """Settle whose layers this process builds. With None, they are Transformer Engine's if it is installed."""
    from recipes.backend.kernels import layers
    from recipes.backend.patches import megatron

    global _library
    library = library or ("te" if layers.has_transformer_engine() else "torch")
    if library == "torch" and _library != "torch":
        layers.local_layers.apply()
        megatron.router_without_transformer_engine.apply()
    elif library == "te" and _library == "torch":
        message = "this recipe needs Transformer Engine, and this process has already put torch's layers in its place"
        raise refusal("kernels", message, "build each recipe in a process of its own")
    _library = library


def hide_transformer_engine() -> None:
    """Keep Megatron from importing it, or Apex. Call this before `load`."""
    for name in ("transformer_engine", "apex"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def prepare(plan: Plan) -> None:
    """Refuse a plan that this process cannot train, and settle whose layers it builds."""
    import torch

    if not plan.hardware.is_cpu and (_on_cpu or not torch.cuda.is_available()):
        why = "has already trained on CPU ranks" if _on_cpu else "sees no CUDA device"
        raise refusal("gpus", f"this recipe needs GPUs, and this process {why}", "build it on a GPU node, or use tiny")
    if faults := stack_faults(plan):
        raise RecipeError(faults)
    choose_layers(plan.kernels.library)


def _adapt_torch_to_cpu() -> None:
    """Hide the GPUs and the libraries that need one, and patch torch. Call this before Megatron is imported."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    hide_transformer_engine()
    from recipes.backend.patches.cpu.torch import ALL

    for patch in ALL:
        patch.apply()

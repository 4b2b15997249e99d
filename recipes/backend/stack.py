"""Loads Megatron, ready for GPUs or for CPU ranks."""

import os
import sys
from importlib import import_module

from recipes.checks.installed import stack_faults
from recipes.spec.faults import RecipeError, refusal
from recipes.spec.plan import Plan

_on_cpu: bool | None = None  # None until loaded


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
    from recipes.backend.patches.megatron_import import no_extension_build

    with no_extension_build:
        import_module("megatron.core")
    from recipes.backend import fsdp, layers
    from recipes.backend.patches import megatron, nemo

    patches = [nemo.wrapping_in(fsdp.BlockwiseFSDP)]
    if cpu:
        from recipes.backend.patches.cpu.megatron import ALL

        patches += ALL
    if cpu or not layers.has_transformer_engine():
        patches += [megatron.local_layers, megatron.router_without_transformer_engine]
    for patch in patches:
        patch.apply()
    _on_cpu = cpu


def require_gpus(plan: Plan) -> None:
    import torch

    if _on_cpu or not torch.cuda.is_available():
        why = "has already trained on CPU ranks" if _on_cpu else "sees no CUDA device"
        raise refusal("gpus", f"this recipe needs GPUs, and this process {why}", "build it on a GPU node, or use tiny")
    if faults := stack_faults(plan):
        raise RecipeError(faults)


def _adapt_torch_to_cpu() -> None:
    """Hide the GPUs and the libraries that need one, and patch torch. Call this before Megatron is imported."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for name in ("transformer_engine", "apex"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    from recipes.backend.patches.cpu.torch import ALL

    for patch in ALL:
        patch.apply()

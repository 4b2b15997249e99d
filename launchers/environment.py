"""The environment that a recipe's workers need, and the record of the one that they had."""

import os
import re
from typing import Any

import recipes
from launchers.credentials import SECRET_NAME, holds_a_secret
from recipes.api.recipe import Recipe
from recipes.checks.installed import Stack
from recipes.spec.accelerators import KINDS, NVIDIA, is_emulated
from recipes.spec.devices import devices

FORKED = "MEGARECIPES_FORKED"  # set for ranks that share the pages of their parent's imports
RECORDED = re.compile(r"(CUDA|NCCL|NVTE|TORCH|PYTORCH|OMP|GLOO|RCCL|HIP|HSA|ROCR|HABANA|PT_HPU)_")
# What Slurm tells a job about its own allocation; and those of its variables that say how to reach the cluster.
OF_A_JOB = re.compile(
    r"(SLURM|SLURMD|SRUN|PMI|PMIX)_|(CUDA|ROCR)_VISIBLE_DEVICES$|GPU_DEVICE_ORDINAL$|ZE_AFFINITY_MASK$"
)
OF_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")


def variables_of_this_job() -> list[str]:
    """Where this process is within a Slurm job, the variables that a job which it submits must not inherit."""
    if not (job := os.getenv("SLURM_JOB_ID")):
        return []
    names = [name for name in os.environ if OF_A_JOB.match(name) and name not in OF_THE_CLUSTER]
    return names + (["TMPDIR"] if job in os.getenv("TMPDIR", "") else [])  # which goes when that job ends


def worker_variables(recipe: Recipe) -> dict[str, str]:
    """Defaults for the workers' environment. A variable that the user has set keeps its value."""
    hardware, layout = recipe.hardware, recipe.parallelism
    wanted = {"TOKENIZERS_PARALLELISM": "false"}
    if hardware.is_cpu:
        return wanted
    device = devices().get(hardware.gpu)
    if device and device.vendor != NVIDIA:
        return wanted | dict(KINDS[device.vendor].variables)
    if not recipe.sharding.fsdp and layout.tp * layout.cp > 1:
        # Before Blackwell, Megatron relies on one connection to start collectives ahead of the work that they overlap.
        blackwell = device and (device.capability or 0) >= 10
        wanted["CUDA_DEVICE_MAX_CONNECTIONS"] = "32" if blackwell else "1"
    if recipe.sharding.nccl_ub:
        wanted["NCCL_NVLS_ENABLE"] = "1"  # NCCL reads it before Megatron gets to set it
    if device and device.rack_nodes:
        # There the network cards reach the GPUs through the CPU's chip-to-chip link.
        wanted |= {"NCCL_NET_GDR_LEVEL": "PHB", "NCCL_NET_GDR_C2C": "1"}
    return wanted


def describe() -> dict[str, Any]:
    import platform  # only here, to keep a dry run quick

    return {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cores": usable_cores(),
        "forked": FORKED in os.environ,
        "emulated": is_emulated(),
        "packages": {"megarecipes": recipes.__version__, **Stack.here().packages},
        "variables": {
            name: value
            for name, value in sorted(os.environ.items())
            if RECORDED.match(name) and not SECRET_NAME.search(name) and not holds_a_secret(value)
        },
    }


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))

"""Rules for environment variables that defeat a flag. Workers inherit the environment of the checking process."""

import os

from recipes.spec.faults import Findings
from recipes.spec.fixes import advice, use
from recipes.spec.plan import Plan
from recipes.spec.rules import rule

ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


@rule
def expandable_segments(plan: Plan) -> Findings:
    """User buffers and CUDA graphs take memory from CUDA pools, which expandable segments rule out."""
    flags = {"--nccl-ub": plan.sharding.nccl_ub, "--cuda-graphs": plan.kernels.cuda_graphs}
    for name in ALLOCATOR_VARIABLES:
        if "expandable_segments:true" in os.getenv(name, "").replace(" ", "").lower():
            for asked in filter(flags.get, flags):
                yield f"{asked} cannot run with expandable_segments:True, which {name} sets", f"unset {name}"


@rule
def switched_off(plan: Plan) -> Findings:
    """No NCCL variable turns off what user buffers or SHARP are for."""
    defeats = [
        (plan.sharding.nccl_ub, "--nccl-ub", "NCCL_NVLS_ENABLE", "0"),
        (plan.sharding.nccl_ub, "--nccl-ub", "NCCL_LOCAL_REGISTER", "0"),
        (plan.sharding.nccl_symmetric, "--nccl-symmetric", "NCCL_WIN_ENABLE", "0"),
        (plan.communication.sharp, "--sharp", "NCCL_SHARP_DISABLE", "1"),
        (plan.communication.sharp, "--sharp", "NCCL_IB_DISABLE", "1"),
    ]
    for is_on, asked, name, value in defeats:
        if is_on and not plan.hardware.is_cpu and os.getenv(name, "").strip() == value:
            yield f"{name}={value} defeats {asked}", f"unset {name}"


@rule
def device_connections(plan: Plan) -> Findings:
    """FSDP overlaps its collectives with compute, which one connection to the GPU would serialize."""
    name = "CUDA_DEVICE_MAX_CONNECTIONS"
    if plan.sharding.fsdp and not plan.hardware.is_cpu and os.getenv(name, "").strip() == "1":
        unset = advice(f"unset {name}")
        fix = unset | use(fsdp=False) if plan.implied_by("fsdp") else unset
        yield f"FSDP needs more than one connection to each GPU, and {name} is 1", fix

"""Parameters, FLOPs and bytes, by arithmetic on the architecture."""

from dataclasses import dataclass

from recipes.estimate.passes import flops_per_step
from recipes.estimate.peak import Bytes, peak
from recipes.estimate.reserve import Reserve, reserve
from recipes.estimate.state import adapter_parameters, is_trained, weight_bytes
from recipes.spec.plan import Plan
from recipes.spec.work import FP32


@dataclass(frozen=True)
class Estimate:
    parameters: int
    trained_parameters: int
    flops_per_step: int
    bytes: Bytes  # on the fullest device
    peak_bytes: int  # their sum
    reserve: Reserve  # the parts of `bytes.reserve`


def estimate(plan: Plan) -> Estimate:
    groups, held = plan.architecture.groups, peak(plan)
    adapters = sum(adapter_parameters(plan, group) * max(group.blocks, 1) for group in groups)
    return Estimate(
        parameters=plan.architecture.parameters + adapters,
        trained_parameters=sum(group.parameters for group in groups if is_trained(plan, group)) + adapters,
        flops_per_step=flops_per_step(plan),
        bytes=held,
        peak_bytes=held.total,
        reserve=reserve(plan, held.tensors),
    )


def checkpoint_bytes(plan: Plan) -> int:
    """The size of a checkpoint.

    A trained parameter has its fp32 weight, Adam's two moments and any average. A frozen one has its weight, unless
    LoRA started from published ones.
    """
    found = estimate(plan)
    frozen = (
        0 if plan.tuning.finetune == "lora" and plan.saving.init_from else found.parameters - found.trained_parameters
    )
    return (4 if plan.optimizer.ema else 3) * FP32 * found.trained_parameters + weight_bytes(plan) * frozen

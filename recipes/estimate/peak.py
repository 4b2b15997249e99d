"""Everything that one device holds at its fullest."""

from dataclasses import dataclass, replace

from recipes.estimate.passes import (
    activation_bytes,
    backward_bytes,
    batch_bytes,
    head_bytes,
    kept_logits,
    logit_values,
    reused_bytes,
    saved_bytes,
)
from recipes.estimate.reserve import reserve
from recipes.estimate.sampling import encoding_bytes, held_encoder_bytes, sampling_bytes
from recipes.estimate.state import (
    StateBytes,
    fp8_weight_bytes,
    gathered_bytes,
    gradient_bytes,
    loose_gradient_bytes,
    queued_gradients,
    state_bytes,
    update_bytes,
    weight_bytes,
)
from recipes.spec.devices import GB
from recipes.spec.plan import Plan
from recipes.spec.work import FP32

# The share of a device that a plan may take without a warning. The rest is for fragmentation and the estimate's error.
USABLE = 0.9


@dataclass(frozen=True)
class Bytes(StateBytes):
    gathered: int
    activations: int
    logits: int
    encoders: int
    reserve: int
    backward: int = 0  # gradients under way, beyond the memory that the logits give back
    sampling: int = 0  # what that takes beyond the memory of a step's passes, which it has

    @property
    def tensors(self) -> int:
        return self.total - self.reserve


def stage_bytes(plan: Plan, stage: int) -> Bytes:
    width = weight_bytes(plan)
    # One chunk of them, beside its gradient. Unless it is compiled, the loss works on two fp32 copies.
    logits = logit_values(plan, stage) * (2 * width + (0 if plan.kernels.compile else 2 * FP32))
    if logits and (kept := kept_logits(plan)):  # they are freed before FSDP takes a bucket for the layer's gradient
        logits = max(logits, logits / 2 + kept * width - loose_gradient_bytes(plan))
    in_block = backward_bytes(plan, stage)
    backward = max(head_bytes(plan, stage), in_block - logits)
    # By the time that FSDP's queue of gradients is full, the loss and those blocks' activations have been freed.
    queued, share = queued_gradients(plan)
    freed = min(queued * gradient_bytes(plan), share * saved_bytes(plan, stage) + logits + backward - in_block)
    tensors = Bytes(
        **vars(state_bytes(plan, stage)),
        gathered=round(gathered_bytes(plan) + fp8_weight_bytes(plan, stage) - freed),
        activations=round(activation_bytes(plan, stage) + batch_bytes(plan)),
        logits=round(logits),
        backward=round(backward),
        encoders=held_encoder_bytes(plan),
        reserve=0,
    )
    reused = round(reused_bytes(plan, stage))
    tensors = replace(tensors, gradients=tensors.gradients - reused)
    passes = tensors.activations + tensors.logits + tensors.backward - reused  # free again when backward has ended
    updating = round(max(update_bytes(plan, stage) - passes, 0))
    tensors = replace(
        tensors, optimizer=tensors.optimizer + updating, sampling=max(sampling_bytes(plan) - passes - updating, 0)
    )
    tensors = replace(tensors, encoders=tensors.encoders or max(encoding_bytes(plan) - tensors.total, 0))
    return replace(tensors, reserve=reserve(plan, tensors.total).total)


def peak(plan: Plan) -> Bytes:
    """The bytes of the pipeline stage that holds the most."""
    return max((stage_bytes(plan, stage) for stage in {0, plan.parallelism.pp - 1}), key=lambda each: each.total)


def fits(plan: Plan, share: float = USABLE) -> bool:
    """Whether the peak takes at most this share of the GPU. True where the device's memory is not known."""
    memory_gb = plan.hardware.gpu_memory_gb
    return memory_gb is None or peak(plan).total <= share * memory_gb * GB

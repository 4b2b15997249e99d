"""Where FSDP's hooks do not fire."""

from typing import Any

from megatron.core.distributed.fsdp.src.megatron_fsdp import MegatronFSDP
from megatron.core.distributed.fsdp.src.megatron_fsdp.megatron_fsdp import TrainingState
from torch import nn


class Root(nn.Module):
    """FSDP calls its module's `forward` directly, which skips the hooks that FSDP put on that module.

    Megatron's wrapper for bf16 hides this. An fp32 model needs a wrapper of its own.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.config = module, module.config

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def end_last_backward(fsdp: MegatronFSDP, blocks: list[Any]) -> None:
    """FSDP learns that a block's backward has ended from the gradient of its input. A block with none, in a frozen
    tower or at the start of an adapted one, would stay gathered from then on."""
    for block in blocks:
        block._training_state = TrainingState.IDLE
    for bucket, group in enumerate(fsdp.param_and_grad_buffer.parameter_groups):
        if group.fsdp_unit_id is not None and fsdp.microbatch_count:
            fsdp.all_gather_pipeline.release_bucket(bucket)

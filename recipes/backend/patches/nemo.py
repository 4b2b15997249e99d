"""NeMo. Its collections are slow to import, so each is imported by the workaround that needs it."""

import sys
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.fp8_utils import get_fp8_context
from megatron.core.transformer import TransformerConfig
from nemo.lightning import megatron_parallel
from nemo.utils.app_state import AppState
from torch import Tensor, nn

from recipes.backend.patches import Changes, Patch


def wrapping_in(fsdp_class: type) -> Patch:
    """NeMo wraps the model in FSDP itself, and has no setting for the class that it uses."""

    def changes() -> Changes:
        yield megatron_parallel, "FullyShardedDataParallel", fsdp_class

    return Patch(changes)


@Patch
def wait_around_wrapping() -> Changes:
    """NeMo copies the weights into their buffers on a stream of its own, and orders it with no other."""
    wrap = megatron_parallel.MegatronParallel.init_ddp

    def wrap_alone(self: Any) -> None:
        torch.cuda.synchronize()
        wrap(self)
        torch.cuda.synchronize()

    yield megatron_parallel.MegatronParallel, "init_ddp", wrap_alone


@Patch
def steps_without_modelopt() -> Changes:
    """Each step asks whether the model is one of Model Optimizer's, and the first imports all of that to find out."""
    ask = megatron_parallel.MegatronStep.adjust_tensor_shapes_fn.fget
    if_imported = property(lambda step: ask(step) if "modelopt.torch.distill" in sys.modules else None)
    yield megatron_parallel.MegatronStep, "adjust_tensor_shapes_fn", if_imported


class _EvenIfEmpty(list):
    def __bool__(self) -> bool:
        return True


@Patch
def reduce_on_every_stage() -> Changes:
    """A stage before the last has no losses. NeMo then copies a zero to the device, which waits for the whole step.

    With this it asks the model's reduction instead.
    """
    run = megatron_parallel.MegatronStep.__call__

    def run_step(self: Any) -> list[Any]:
        outputs = run(self)
        is_ours = isinstance(getattr(self.pipeline.module, "training_loss_reduction", None), MeanOverTokens)
        return _EvenIfEmpty(outputs) if is_ours else outputs

    yield megatron_parallel.MegatronStep, "__call__", run_step


class MeanOverTokens(megatron_parallel.MaskedTokenLossReduction):
    """NeMo's reduction asks the device whether each microbatch has tokens. One with none adds nothing anyway.

    It also holds itself through a hook, and so would keep its batch on the device until Python next collects garbage.
    """

    def __init__(self) -> None:
        super().__init__()
        self._forward_pre_hooks.clear()

    def forward(self, output: Tensor) -> Any:
        return super().forward(self.batch, output)

    def reduce(self, microbatches: list[dict[str, Tensor]]) -> Tensor:
        if len(microbatches) == 0:  # before the last pipeline stage
            return torch.zeros((), device=torch.cuda.current_device())
        totals = torch.stack([each["loss_sum_and_ub_size"] for each in microbatches]).sum(dim=0)
        torch.distributed.all_reduce(totals, group=parallel_state.get_data_parallel_group(with_context_parallel=True))
        return totals[0] / totals[1]


def enable_nvtx_ranges() -> None:
    """NeMo's own NVTX ranges have only a private switch."""
    AppState()._nvtx_ranges = True


def tensor_parallel_buffers() -> Any:
    """A callback that only allocates Transformer Engine's buffers. NeMo's would overwrite the other overlaps too."""
    from nemo.lightning.pytorch.callbacks.megatron_comm_overlap import MegatronCommOverlapCallback

    class TensorParallelBuffers(MegatronCommOverlapCallback):
        def setup(self, *args: Any, **kwargs: Any) -> None:
            self.need_tp_overlap_ub_init, self.tp_comm_bootstrap_backend = True, "nccl"

    return TensorParallelBuffers()


def finish_vision_config(config: TransformerConfig) -> None:
    """NeMo's vision configs skip Megatron's `__post_init__`, and with it Megatron's defaults and checks."""
    TransformerConfig.__post_init__(config)


def use_megatrons_fp8_context(flux: nn.Module) -> None:
    """NeMo's FLUX makes a context of its own, which knows other names for the scaling recipes than Megatron's."""
    flux.get_fp8_context = partial(get_fp8_context, flux.config)


def scale_rotary_embedding(decoder: nn.Module) -> None:
    """NeMo's Llama 4 config has `rope_scaling`, and nothing reads it."""
    from nemo.collections.llm.gpt.model.llama import apply_rope_scaling

    decoder.rotary_pos_emb.inv_freq = apply_rope_scaling(decoder.rotary_pos_emb.inv_freq)

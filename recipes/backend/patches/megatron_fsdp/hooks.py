"""Where FSDP's hooks do not fire, and what setting them costs."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from megatron.core.distributed.fsdp.src.megatron_fsdp import MegatronFSDP, param_and_grad_buffer
from megatron.core.distributed.fsdp.src.megatron_fsdp.megatron_fsdp import TrainingState
from torch import Tensor, nn

from recipes.backend.patches import Changes, Patch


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


def with_input_gradient(block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """FSDP reduces a block's gradients when its input gets one, and those of all other blocks together at the end.

    The pool has room for only one block's. So a block that is first in its network gets an input that wants a gradient.
    """
    inputs = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and each.is_floating_point()]
    if not inputs or not torch.is_grad_enabled() or any(each.requires_grad for each in inputs):
        return args, kwargs
    first = inputs[0].detach().requires_grad_()
    args = tuple(first if each is inputs[0] else each for each in args)
    return args, {name: first if each is inputs[0] else each for name, each in kwargs.items()}


def reduce_in_order(fsdp: MegatronFSDP) -> None:
    """The gradients that no hook has taken are reduced in the order of a set, which is not the same on all ranks."""
    pipeline, bucket_of = fsdp.grad_reduce_pipeline, fsdp.param_and_grad_buffer.param_to_param_group
    reduce = pipeline.reduce_gradients
    pipeline.reduce_gradients = lambda parameters, **options: reduce(sorted(parameters, key=bucket_of.get), **options)


@Patch
def count_parameters_once() -> Changes:
    """As it sets its hooks, FSDP walks the whole model once for each of its modules."""
    register = MegatronFSDP._register_fsdp_hooks

    def register_quickly(self: MegatronFSDP, root: nn.Module) -> None:
        parameters, walk = list(root.parameters()), root.parameters
        with mock.patch.object(root, "parameters", lambda recurse=True: parameters if recurse else walk(False)):
            register(self, root)

    yield MegatronFSDP, "_register_fsdp_hooks", register_quickly


@Patch
def shards_unchecked() -> Changes:
    """FSDP checks that all ranks' shards together cover a tensor. A traced rank has only copies of its own."""
    yield param_and_grad_buffer, "validate_uneven_dtensor", lambda tensor: None


def wait_for_a_slot(fsdp: MegatronFSDP, weights: list[Any]) -> None:
    """`get_main_grad` takes one of the pool's slots for gradients, and does not wait for a reduction to free one.

    FSDP waits before it calls that itself. This is for the `weights` whose products call it.
    """

    def waiting(usual: Callable[[], Tensor], bucket: int) -> Tensor:
        fsdp.grad_reduce_pipeline._enforce_double_buffer_limit([bucket])
        return usual()

    bucket_of = fsdp.param_and_grad_buffer.param_to_param_group
    for weight in weights:
        weight.get_main_grad = partial(waiting, weight.get_main_grad, bucket_of[weight])

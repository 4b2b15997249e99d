"""Builds a network without holding its weights, for FSDP to shard and a checkpoint to fill."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook


@contextmanager
def hollow_parameters(dtype: torch.dtype) -> Iterator[None]:
    """The parameters that are made in here all lie on the same memory, so their values mean nothing.

    The meta device would do too, but Megatron then needs a `reset_parameters` that most of these layers lack.
    """
    scratch: dict[torch.device, torch.Tensor] = {}

    def hollow(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None:
            device, count = parameter.device, parameter.numel()
            if device not in scratch or len(scratch[device]) < count:
                scratch[device] = torch.zeros(count, dtype=dtype, device=device)
            parameter.data = scratch[device][:count].view(parameter.shape)

    with register_module_parameter_registration_hook(hollow):
        yield

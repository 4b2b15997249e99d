"""Causal attention within packed samples, as one call of FlashAttention's kernel for sequences of any lengths.

The number of samples changes with each micro batch, so it is an operator of its own, which the compiler leaves whole.
"""

from functools import lru_cache
from typing import Any

import numpy
import torch
from torch import Tensor

from recipes.backend.device import sent
from recipes.backend.patches.torch import flash_attention_of_samples

MOST_CHANNELS = 256  # of a head


def takes(query: Tensor, key: Tensor) -> bool:
    """The kernel is NVIDIA's, and has no fp32. Under CP, a rank's first sample has more keys than queries."""
    has_kernel = query.is_cuda and not torch.version.hip and query.dtype != torch.float32
    return has_kernel and query.shape[0] == key.shape[0] and query.shape[3] % 8 == 0 and query.shape[3] <= MOST_CHANNELS


def attend_varlen(query: Tensor, key: Tensor, value: Tensor, positions: Tensor, scale: float | None) -> Tensor:
    """On [sequence, batch, head, channel]."""
    inputs = [each.transpose(0, 1).flatten(0, 1).contiguous() for each in (query, key, value)]
    output, _ = _attend(*inputs, positions, scale)
    return output.unflatten(0, (query.shape[1], -1)).transpose(0, 1).flatten(2).contiguous()


@lru_cache(maxsize=64)  # every layer asks, and a pipeline has several micro batches under way
def _bounds(is_start: bytes) -> tuple[Tensor, int]:
    """Where each sample starts and the last one ends, and the longest length."""
    bounds = numpy.append(numpy.flatnonzero(numpy.frombuffer(is_start, bool)), len(is_start)).astype(numpy.int32)
    return sent(torch.from_numpy(bounds)), int(numpy.diff(bounds).max())


def _bounds_for(query: Tensor, positions: Tensor) -> tuple[Tensor, int]:
    return _bounds((positions.numpy()[:, : len(query) // len(positions)] == 0).tobytes())


@torch.library.custom_op("megarecipes::attend_varlen", mutates_args=())
def _attend(query: Tensor, key: Tensor, value: Tensor, positions: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    output, log_sums = flash_attention_of_samples([query, key, value], *_bounds_for(query, positions), scale)
    return output, log_sums


@torch.library.custom_op("megarecipes::attend_varlen_backward", mutates_args=())
def _gradients(gradient: Tensor, kept: list[Tensor], positions: Tensor, scale: float | None) -> list[Tensor]:
    return flash_attention_of_samples([gradient.contiguous(), *kept], *_bounds_for(gradient, positions), scale)


def _keep(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    *attended, positions, ctx.scale = inputs
    ctx.save_for_backward(*attended, *output, positions)


def _backward(ctx: Any, gradient: Tensor, of_log_sums: Tensor) -> tuple[Tensor | None, ...]:
    *kept, positions = ctx.saved_tensors
    return *_gradients(gradient, kept, positions, ctx.scale), None, None


def _empty_results(query: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


_attend.register_fake(_empty_results)
_attend.register_autograd(_backward, setup_context=_keep)
_gradients.register_fake(lambda _, kept, *rest: [each.new_empty(each.shape) for each in kept[:3]])

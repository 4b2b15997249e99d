"""Calls of torch's fused attention, on [sequence, batch, head, channel]. They never build the score matrix."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from recipes.backend.patches.torch import flash_attention_of_last


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None, **mask: Any) -> Tensor:
    repeats = query.shape[2] // key.shape[2]
    if repeats > 1 and query.is_cuda and query.dtype == torch.float32:
        # The GPU kernels that take grouped queries have no fp32, and torch would fall back on the score matrix.
        key, value, repeats = key.repeat_interleave(repeats, dim=2), value.repeat_interleave(repeats, dim=2), 1
    elif repeats > 1:
        value = value.contiguous()  # as a view, it would keep the queries and keys from before their rotation
    return _by_token(
        scaled_dot_product_attention(*_by_head(query, key, value), scale=scale, enable_gqa=bool(repeats > 1), **mask)
    )


def attend_to_past(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Causal attention of the last tokens of a sequence."""
    if query.is_cuda and query.dtype != torch.float32:
        query, key, value = _by_head(query, key, value)
        return _by_token(flash_attention_of_last(query, key, value, scale))
    # With the queries reversed, each row of the mask is the last one shifted, so one vector holds them all.
    line = torch.cat([query.new_zeros(len(key)), query.new_full((len(query) - 1,), -torch.inf)])
    mask = line.as_strided((len(query), len(key)), (1, 1))  # `unfold` would compile again for each length
    return attend(query.flip(0), key, value, scale, attn_mask=mask).flip(0)


def _by_head(*tensors: Tensor) -> list[Tensor]:
    return [tensor.permute(1, 2, 0, 3) for tensor in tensors]


def _by_token(output: Tensor) -> Tensor:
    return output.permute(2, 0, 1, 3).flatten(2).contiguous()

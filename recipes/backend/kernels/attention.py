"""Core attention on torch's fused kernels, in place of Transformer Engine's. It never builds the score matrix."""

from typing import Any, NamedTuple

import numpy
import torch
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, distributed, nn
from torch.nn.functional import scaled_dot_product_attention

from recipes.backend.device import sent
from recipes.backend.patches.torch import flash_attention_of_last

UNSUPPORTED = ("attention_bias", "packed_seq_params")


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: distributed.ProcessGroup) -> Tensor:
        ctx.group, whole = group, part.new_empty(len(part) * group.size(), *part.shape[1:])
        distributed.all_gather_into_tensor(whole, part, group=group)
        return whole

    @staticmethod
    def backward(ctx: Any, whole: Tensor) -> tuple[Tensor, None]:
        part = whole.new_empty(len(whole) // ctx.group.size(), *whole.shape[1:])
        distributed.reduce_scatter_tensor(part, whole.contiguous(), group=ctx.group)
        return part, None


def gathered(tensor: Tensor, dim: int = 0) -> Tensor:
    """The parts of all context parallel ranks, in rank order. Backward sums each part's gradients on its rank."""
    group = parallel_state.get_context_parallel_group()
    return _Gather.apply(tensor.movedim(dim, 0).contiguous(), group).movedim(0, dim)


class Segments(NamedTuple):
    """Sets of tokens that attend only to each other, laid out as the rows of a batch that is padded to the longest."""

    tokens: Tensor  # [set, place]: the index of each token
    is_real: Tensor  # [set, place]
    places: Tensor  # [token]: its index in the flattened rows

    @classmethod
    def of(cls, sets: numpy.ndarray) -> "Segments":
        """From the number of each token's set. They are worked out on the host, so the device is never asked."""
        order, lengths = sets.argsort(kind="stable"), numpy.unique(sets, return_counts=True)[1]
        is_real = numpy.arange(lengths.max()) < lengths[:, None]
        tokens, places = numpy.zeros(is_real.shape, numpy.int64), numpy.empty(len(sets), numpy.int64)
        tokens[is_real], places[order] = order, numpy.flatnonzero(is_real)
        return cls(*(sent(torch.from_numpy(array)) for array in (tokens, is_real, places)))


class Attention(nn.Module):
    """Causal or unmasked attention over [sequence, batch, head, channel], or within the segments of one sequence."""

    def __init__(self, config: TransformerConfig, attn_mask_type: AttnMaskType, **unused: Any) -> None:
        super().__init__()
        self.config = config
        self.causal = attn_mask_type == AttnMaskType.causal

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Tensor:
        if isinstance(attention_mask, Segments):
            return self._attend_within(attention_mask, query, key, value)
        if attention_mask is not None or any(options.get(name) is not None for name in UNSUPPORTED):
            raise NotImplementedError("attention masks, biases and packed sequences need --kernels te")
        if self.config.context_parallel_size > 1:
            if self.causal:
                return self._attend_across_ranks(query, key, value)
            key, value = gathered(key), gathered(value)
        return self._attend(query, key, value, is_causal=self.causal)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, **mask: Any) -> Tensor:
        repeats = query.shape[2] // key.shape[2]
        if repeats > 1 and query.is_cuda and query.dtype == torch.float32:
            # The GPU kernels that take grouped queries have no fp32, and torch would fall back on the score matrix.
            key, value, repeats = key.repeat_interleave(repeats, dim=2), value.repeat_interleave(repeats, dim=2), 1
        elif repeats > 1:
            value = value.contiguous()  # as a view, it would keep the queries and keys from before their rotation
        options = {"scale": self.config.softmax_scale, "enable_gqa": bool(repeats > 1)}
        return _by_token(scaled_dot_product_attention(*_by_head(query, key, value), **options, **mask))

    def _attend_within(self, segments: Segments, *inputs: Tensor) -> Tensor:
        """The mask has one value for each key, and is no matrix."""
        rows = [tensor[:, 0][segments.tokens].transpose(0, 1) for tensor in inputs]
        output = self._attend(*rows, attn_mask=segments.is_real[:, None, None])
        return output.transpose(0, 1).flatten(0, 1).index_select(0, segments.places).unsqueeze(1)

    def _attend_across_ranks(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Megatron cuts the sequence into 2 x CP chunks, and gives rank r the r-th from each end."""
        group = parallel_state.get_context_parallel_group()
        chunks = 2 * group.size()

        def whole(tensor: Tensor) -> Tensor:
            dealt = gathered(tensor).chunk(chunks)
            return torch.cat([*dealt[0::2], *reversed(dealt[1::2])])

        key, value, outputs = whole(key), whole(value), []
        for chunk, index in zip(query.chunk(2), (group.rank(), chunks - 1 - group.rank()), strict=True):
            seen = (index + 1) * len(chunk)
            outputs.append(self._attend_to_past(chunk, key[:seen], value[:seen]))
        return torch.cat(outputs)

    def _attend_to_past(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Causal attention of the last tokens of a sequence."""
        if query.is_cuda and query.dtype != torch.float32:
            query, key, value = _by_head(query, key, value)
            return _by_token(flash_attention_of_last(query, key, value, self.config.softmax_scale))
        # With the queries reversed, each row of the mask is the last one shifted, so one vector holds them all.
        line = torch.cat([query.new_zeros(len(key)), query.new_full((len(query) - 1,), -torch.inf)])
        return self._attend(query.flip(0), key, value, attn_mask=line.unfold(0, len(key), 1)).flip(0)


def _by_head(*tensors: Tensor) -> list[Tensor]:
    return [tensor.permute(1, 2, 0, 3) for tensor in tensors]


def _by_token(output: Tensor) -> Tensor:
    return output.permute(2, 0, 1, 3).flatten(2).contiguous()

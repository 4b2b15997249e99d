"""Core attention on torch's fused kernels, in place of Transformer Engine's. It never builds the score matrix."""

from typing import Any, NamedTuple

import numpy
import torch
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, distributed, nn

from recipes.backend.device import sent
from recipes.backend.kernels.fused_attention import attend, attend_to_past
from recipes.backend.kernels.packed import Packed, attend_packed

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
    """Causal or unmasked attention over [sequence, batch, head, channel], or within segments or packed samples."""

    def __init__(self, config: TransformerConfig, attn_mask_type: AttnMaskType, **unused: Any) -> None:
        super().__init__()
        self.config = config
        self.causal = attn_mask_type == AttnMaskType.causal
        self.past: dict[Any, Any] | None = None  # during a reply, the keys and values so far, by layer

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Tensor:
        if self.past is not None:  # the prompt, and then one token at a time
            if seen := self.past.get(self):
                key, value = torch.cat([seen[0], key]), torch.cat([seen[1], value])
            self.past[self] = key, value
            return attend(query, key, value, self.config.softmax_scale, is_causal=not seen)
        if isinstance(attention_mask, Segments):
            return self._attend_within(attention_mask, query, key, value)
        packed, scale = attention_mask if isinstance(attention_mask, Packed) else None, self.config.softmax_scale
        if (attention_mask is not None and packed is None) or any(
            options.get(name) is not None for name in UNSUPPORTED
        ):
            raise NotImplementedError("attention masks, biases and Megatron's packed sequences need --kernels te")
        if self.config.context_parallel_size > 1:
            if self.causal:
                return self._attend_across_ranks(query, key, value, packed)
            key, value = gathered(key), gathered(value)
        if packed is not None:
            return attend_packed(query, key, value, packed.positions, 0, scale)
        return attend(query, key, value, scale, is_causal=self.causal)

    def _attend_within(self, segments: Segments, *inputs: Tensor) -> Tensor:
        """The mask has one value for each key, and is no matrix."""
        query, key, value = (tensor[:, 0][segments.tokens].transpose(0, 1) for tensor in inputs)
        output = attend(query, key, value, self.config.softmax_scale, attn_mask=segments.is_real[:, None, None])
        return output.transpose(0, 1).flatten(0, 1).index_select(0, segments.places).unsqueeze(1)

    def _attend_across_ranks(self, query: Tensor, key: Tensor, value: Tensor, packed: Packed | None) -> Tensor:
        """Megatron cuts the sequence into 2 x CP chunks, and gives rank r the r-th from each end."""
        group, scale = parallel_state.get_context_parallel_group(), self.config.softmax_scale
        chunks = 2 * group.size()

        def whole(tensor: Tensor) -> Tensor:
            dealt = gathered(tensor).chunk(chunks)
            return torch.cat([*dealt[0::2], *reversed(dealt[1::2])])

        key, value, outputs = whole(key), whole(value), []
        for chunk, index in zip(query.chunk(2), (group.rank(), chunks - 1 - group.rank()), strict=True):
            first, seen = index * len(chunk), (index + 1) * len(chunk)
            if packed is None:
                outputs.append(attend_to_past(chunk, key[:seen], value[:seen], scale))
            else:
                outputs.append(attend_packed(chunk, key[:seen], value[:seen], packed.positions, first, scale))
        return torch.cat(outputs)

"""Causal attention within each of the samples that are packed into a sequence, with no mask.

Where `varlen` has no kernel, samples of about one length are gathered into a batch for the usual one, so a layer makes
a few calls. That changes with each micro batch, so it is an operator of its own, which the compiler leaves whole.
"""

from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from recipes.backend.device import sent
from recipes.backend.kernels import varlen
from recipes.backend.kernels.fused_attention import attend, attend_to_past


class Packed(NamedTuple):
    """Stands where an attention mask would."""

    positions: Tensor  # [batch, sequence], on the host: each token's place in its own sample


class _Layout(NamedTuple):
    """Where the tokens of each batch come from, and go back to, as indices of a flattened [sequence, batch]."""

    queries: Tensor
    keys: Tensor
    outputs: Tensor
    batches: list[tuple[int, int, int]]  # the samples, queries and keys of each


@lru_cache(maxsize=64)  # every layer asks, and a pipeline has several micro batches under way
def _layout(is_start: bytes, rows: int, first: int, count: int) -> _Layout:
    """For the `count` queries from `first` on, which are all of a sequence unless it is split among ranks."""
    groups: dict[object, list[tuple[int, int, int, int]]] = {}
    for row, starts in enumerate(numpy.frombuffer(is_start, bool).reshape(rows, -1)):
        for start, stop in pairwise([*numpy.flatnonzero(starts).tolist(), len(starts)]):
            low, high = max(start, first), min(stop, first + count)
            if low < high:  # a sample that began before these queries has more keys, and a batch of its own
                groups.setdefault((high - low).bit_length() if low == start else (row,), []).append(
                    (row, start, low, high)
                )
    queries, keys, batches, outputs, done = [], [], [], numpy.empty(count * rows, numpy.int64), 0
    for group in groups.values():
        in_row, starts, lows, highs = numpy.array(group).T
        asking, asked = (each + numpy.arange((highs - each).max())[:, None] for each in (lows, starts))
        # Shorter samples repeat their last token, which nothing before it can see.
        queries.append(((numpy.minimum(asking, highs - 1) - first) * rows + in_row).ravel())
        keys.append((numpy.minimum(asked, highs - 1) * rows + in_row).ravel())
        real = numpy.flatnonzero(asking < highs)
        outputs[queries[-1][real]], done = done + real, done + asking.size
        batches.append((len(group), len(asking), len(asked)))
    indices = (sent(torch.from_numpy(each)) for each in (numpy.concatenate(queries), numpy.concatenate(keys), outputs))
    return _Layout(next(indices), next(indices), next(indices), batches)


def _layout_for(query: Tensor, positions: Tensor, first: int) -> _Layout:
    return _layout((positions.numpy() == 0).tobytes(), len(positions), first, len(query))


def _attend(layout: _Layout, scale: float | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    def batched(tensor: Tensor, indices: Tensor, lengths: list[tuple[int, int]]) -> list[Tensor]:
        parts = tensor.flatten(0, 1).index_select(0, indices).split([tokens * samples for tokens, samples in lengths])
        return [part.unflatten(0, shape) for part, shape in zip(parts, lengths, strict=True)]

    queries = batched(query, layout.queries, [(asking, samples) for samples, asking, _ in layout.batches])
    keys, values = (
        batched(each, layout.keys, [(asked, samples) for samples, _, asked in layout.batches]) for each in (key, value)
    )
    outputs = [
        attend(*inputs, scale, is_causal=True) if len(inputs[0]) == len(inputs[1]) else attend_to_past(*inputs, scale)
        for inputs in zip(queries, keys, values, strict=True)
    ]
    joined = torch.cat([each.flatten(0, 1) for each in outputs])
    return joined.index_select(0, layout.outputs).unflatten(0, query.shape[:2])


def attend_packed(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, first: int, scale: float | None
) -> Tensor:
    """The queries are those of the tokens from `first` on."""
    if varlen.takes(query, key):
        return varlen.attend_varlen(query, key, value, positions, scale)
    return _in_batches(query, key, value, positions, first, scale)


@torch.library.custom_op("megarecipes::attend_packed", mutates_args=())
def _in_batches(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, first: int, scale: float | None
) -> Tensor:
    return _attend(_layout_for(query, positions, first), scale, query, key, value)


@torch.library.custom_op("megarecipes::attend_packed_backward", mutates_args=())
def _gradients(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, positions: Tensor, first: int, scale: float | None
) -> list[Tensor]:
    """Attends again, which spares keeping the gathered copies."""
    _, backward = torch.func.vjp(partial(_attend, _layout_for(query, positions, first), scale), query, key, value)
    return [each.contiguous() for each in backward(gradient)]


def _keep(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.settings = inputs[4:]


_in_batches.register_fake(lambda query, *_: query.new_empty(*query.shape[:2], query.shape[2] * query.shape[3]))
_gradients.register_fake(lambda _, *inputs: [each.new_empty(each.shape) for each in inputs[:3]])
_in_batches.register_autograd(
    lambda ctx, gradient: (*_gradients(gradient, *ctx.saved_tensors, *ctx.settings), None, None, None),
    setup_context=_keep,
)

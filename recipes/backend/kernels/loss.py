"""Cross entropy, fused with the output layer. The logits are made a chunk at a time, and kept only if small."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    copy_to_tensor_model_parallel_region,
    gather_from_sequence_parallel_region,
)
from torch import Tensor, distributed, nn

from recipes.backend.device import sent
from recipes.backend.patches.megatron import loss_from_head
from recipes.spec.work import loss_chunks

SIDE = 64  # products are fastest with sides that are multiples of it


def _is_label(logits: Tensor, labels: Tensor) -> Tensor:
    """A label outside these logits' part of the vocabulary matches none of them."""
    return torch.arange(logits.shape[1], device=logits.device) == labels.unsqueeze(1)


def _totals(logits: Tensor, labels: Tensor) -> Tensor:
    """For each token, the log of the sum of the exponentials, and its label's logit or else zero."""
    logits = logits.float()
    return torch.stack([logits.logsumexp(dim=1), torch.where(_is_label(logits, labels), logits, 0).sum(dim=1)])


def _slopes(logits: Tensor, labels: Tensor, log_sums: Tensor, scales: Tensor) -> Tensor:
    """The gradient of the logits, if each token's loss has the gradient in `scales`."""
    chances = (logits.float() - log_sums.unsqueeze(1)).exp()
    return (torch.where(_is_label(logits, labels), chances - 1, chances) * scales.unsqueeze(1)).to(logits.dtype)


def _places(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """A column for each label, and whether it is the label's own."""
    columns = labels.clamp(0, logits.shape[1] - 1)
    return columns.unsqueeze(1), (columns == labels).unsqueeze(1)


def _eager_totals(logits: Tensor, labels: Tensor) -> Tensor:
    columns, is_own = _places(logits, labels)
    return torch.stack([logits.float().logsumexp(dim=1), (logits.gather(1, columns) * is_own).float().squeeze(1)])


def _eager_slopes(logits: Tensor, labels: Tensor, log_sums: Tensor, scales: Tensor) -> Tensor:
    columns, is_own = _places(logits, labels)
    chances = (logits - log_sums.unsqueeze(1)).exp_()
    return chances.scatter_add_(1, columns, -is_own.float()).mul_(scales.unsqueeze(1)).to(logits.dtype)


class Passes(NamedTuple):
    """The two passes over a chunk of logits. Eagerly they work in place, and look only at the labels' columns."""

    totals: Callable = _eager_totals
    slopes: Callable = _eager_slopes

    @classmethod
    def of(cls, compiled: bool, dynamic: bool, cap: float | None = None) -> "Passes":
        """Compiled, each is one kernel, which makes no fp32 copy. `cap` bounds the logits softly, as Gemma does."""
        passes = cls(_totals, _slopes) if compiled else cls()
        passes = _capped(passes, cap) if cap else passes
        return cls(*(torch.compile(each, fullgraph=True, dynamic=dynamic) for each in passes)) if compiled else passes


def _capped(usual: Passes, cap: float) -> Passes:
    def slopes(logits: Tensor, *rest: Tensor) -> Tensor:
        bounded = torch.tanh(logits.float() / cap)
        return (usual.slopes(cap * bounded, *rest) * (1 - bounded.square())).to(logits.dtype)

    return Passes(lambda logits, labels: usual.totals(cap * torch.tanh(logits.float() / cap), labels), slopes)


class _CrossEntropy(torch.autograd.Function):
    """Each token's loss, from [token, channel] and this tensor parallel rank's rows of the output layer.

    Forward takes chunks of tokens. Under a frozen layer it also finds the gradient of each token, so that backward has
    only to scale it. A trained layer's backward takes chunks of the vocabulary, so that each row of its own gradient
    comes from one product. It makes their logits again, unless it `keeps` them. `added` goes onto the logits in
    `columns`, for the tokens that LoRA trains.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        added: Tensor | None,
        columns: Tensor | None,
        labels: Tensor,
        group: Any,
        passes: Passes,
        count: int,
        keeps: bool,
    ) -> Tensor:
        ctx.passes, ctx.is_trained, ctx.count = passes, ctx.needs_input_grad[1], count
        labels = labels - group.rank() * len(weight)
        totals, gradients, of_added = [], [], []
        kept = hidden.new_empty(len(hidden), len(weight)) if keeps and ctx.is_trained else None
        for number, (tokens, wanted) in enumerate(zip(hidden.chunk(count), labels.chunk(count), strict=True)):
            logits = torch.mm(tokens, weight.T, out=None if kept is None else kept.chunk(count)[number])
            if added is not None:
                logits.index_add_(1, columns, added.chunk(count)[number])
            totals.append(_over_ranks(passes.totals(logits, wanted), group))
            if ctx.needs_input_grad[0] and not ctx.is_trained:
                log_sums = totals[-1][0]
                logits = passes.slopes(logits, wanted, log_sums, torch.ones_like(log_sums))
                gradients.append(logits @ weight)
                of_added += [] if added is None else [logits.index_select(1, columns)]
            del logits  # before the next are made
        log_sums, of_labels = torch.cat(totals, dim=1)
        if ctx.is_trained:
            ctx.save_for_backward(hidden, weight, labels, log_sums, kept)
        elif gradients:
            ctx.save_for_backward(torch.cat(gradients), torch.cat(of_added) if of_added else None)
        return log_sums - of_labels

    @staticmethod
    def backward(ctx: Any, scales: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.is_trained:
            scaled = (
                None if each is None else (each * scales.unsqueeze(1)).to(each.dtype) for each in ctx.saved_tensors
            )
            return next(scaled), None, next(scaled), *[None] * 6
        hidden, weight, labels, log_sums, kept = ctx.saved_tensors
        of_hidden, of_weight = torch.zeros_like(hidden, dtype=torch.float32), torch.empty_like(weight)
        size, scales = -(-len(weight) // (SIDE * ctx.count)) * SIDE, scales.contiguous()
        for start in range(0, len(weight), size):
            rows = weight[start : start + size]
            logits = hidden @ rows.T if kept is None else kept[:, start : start + size]
            slopes = ctx.passes.slopes(logits, labels - start, log_sums, scales)
            del logits
            of_hidden += slopes @ rows
            torch.mm(slopes.T, hidden, out=of_weight[start : start + size])
            del slopes
        return of_hidden.to(hidden.dtype), of_weight, *[None] * 7


def _over_ranks(totals: Tensor, group: Any) -> Tensor:
    """`_totals` of the whole vocabulary, from those of each rank's part."""
    if group.size() == 1:
        return totals
    by_rank = totals.new_empty(2 * group.size(), totals.shape[1])
    distributed.all_gather_into_tensor(by_rank, totals, group=group)
    return torch.stack([by_rank[0::2].logsumexp(dim=0), by_rank[1::2].sum(dim=0)])


class ChunkedLoss:
    """What any output layer needs to find the loss of each token."""

    tp_group: Any
    passes: Passes
    own_loss: Callable[[Tensor, Tensor], Tensor] | None  # a user's, which takes the whole logits
    keeps_logits = False
    trained: numpy.ndarray | None = None  # [batch, sequence]: the tokens whose loss counts. Others may get zero.
    token_rows: Sequence[nn.Module] = ()  # those of --lora-tokens; in a list, since they may be the embeddings' child

    def losses_of(self, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        """From hidden states of [sequence, batch, channel]. Labels and losses are [batch, sequence]."""
        return self._losses(hidden.flatten(0, 1), weight, labels.T.flatten()).view(hidden.shape[:2]).T.contiguous()

    def _losses(self, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        """Prompts and padding get no logits, but for those that fill up the last product."""
        total, chunks = len(labels), loss_chunks(len(labels))
        if self.trained is None or (count := max(-(-int(self.trained.sum()) // SIDE), 1) * SIDE) >= total:
            return self._cross_entropy(hidden, weight, labels, chunks)
        rows = sent(torch.from_numpy((~self.trained.T.ravel()).argsort(kind="stable")[:count]))
        hidden, labels, chunks = hidden.index_select(0, rows), labels[rows], -(-chunks * count // total)
        losses = self._cross_entropy(hidden, weight, labels, chunks)
        return losses.new_zeros(total).index_copy(0, rows, losses)

    def _cross_entropy(self, hidden: Tensor, weight: Tensor, labels: Tensor, chunks: int) -> Tensor:
        added = next(((rows(hidden, whole=False), rows.columns) for rows in self.token_rows), (None, None))
        return _CrossEntropy.apply(
            hidden, weight, *added, labels, self.tp_group, self.passes, chunks, self.keeps_logits
        )


class Head(ChunkedLoss, ColumnParallelLinear):
    """An output layer that, given [batch, sequence] labels, returns the loss of each."""

    def forward(self, hidden: Tensor, weight: Tensor | None = None, labels: Tensor | None = None, **rest: Any) -> Any:
        if labels is None:
            return super().forward(hidden, weight, **rest)
        if self.own_loss:
            logits, _ = super().forward(hidden, weight, runtime_gather_output=True)
            for rows in self.token_rows:
                whole = gather_from_sequence_parallel_region(hidden, False) if self.sequence_parallel else hidden
                logits = logits.index_add(2, rows.ids, rows(whole))
            if (losses := self.own_loss(logits.transpose(0, 1).float(), labels)).shape != labels.shape:
                raise ValueError(f"the loss must be each token's, of shape {[*labels.shape]}, not {[*losses.shape]}")
            return losses.contiguous()
        share = gather_from_sequence_parallel_region if self.sequence_parallel else copy_to_tensor_model_parallel_region
        return self.losses_of(share(hidden, group=self.tp_group), self.weight if weight is None else weight, labels)


def fuse_loss(decoder: nn.Module, compiled: bool, own_loss: Callable | None = None, dynamic: bool = False) -> None:
    """Make the decoder's loss a chunked one, if this pipeline stage has it."""
    if decoder.post_process:
        head = decoder.output_layer
        head.__class__, head.own_loss = Head, own_loss
        head.passes = Passes.of(compiled, dynamic)
        loss_from_head(decoder)

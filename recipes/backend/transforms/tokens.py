"""--lora-tokens: a few rows of the frozen embeddings and output layer are trained, as what is added to them."""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region, scatter_to_sequence_parallel_region
from torch import Tensor, nn


class TokenRows(nn.Module):
    """Every tensor parallel rank has all the rows, and finds their whole gradient."""

    strength = 1  # 0 turns it off

    def __init__(self, ids: list[int], table: Tensor) -> None:
        """`table` is this rank's part of the vocabulary."""
        super().__init__()
        first = parallel_state.get_tensor_model_parallel_rank() * len(table)
        own = [place for place, token in enumerate(ids) if 0 <= token - first < len(table)]
        self.weight = nn.Parameter(table.new_zeros(len(ids), table.shape[1]))
        self.own = slice(own[0], own[-1] + 1) if own else slice(0)
        self.register_buffer("ids", torch.tensor(ids, device=table.device), persistent=False)
        self.register_buffer("columns", self.ids[self.own] - first, persistent=False)  # in this rank's logits

    def forward(self, given: Tensor, whole: bool = True) -> Tensor:
        """What is added to the embeddings of tokens, or to the logits of hidden states: all, or this rank's."""
        rows = self.weight * self.strength
        if not given.is_floating_point():
            return (given.unsqueeze(-1) == self.ids).to(rows.dtype) @ rows
        return given @ (rows if whole else copy_to_tensor_model_parallel_region(rows)[self.own]).T


def train_tokens(decoder: nn.Module, ids: list[int]) -> None:
    if decoder.pre_process:
        add_rows(decoder.embedding.word_embeddings, ids)
    if decoder.post_process:
        tied = decoder.embedding.word_embeddings if decoder.share_embeddings_and_output_weights else None
        add_output_rows(decoder.output_layer, ids, tied)


def add_output_rows(head: nn.Module, ids: list[int], tied: nn.Module | None) -> None:
    """An output layer that is `tied` to embeddings shares their rows."""
    if tied is None:
        head.lora_tokens = TokenRows(ids, head.weight)
    head.token_rows = [(head if tied is None else tied).lora_tokens]


def add_rows(embeddings: nn.Module, ids: list[int]) -> None:
    embeddings.lora_tokens = TokenRows(ids, embeddings.weight)
    embeddings.register_forward_hook(_with_rows)


def _with_rows(layer: nn.Module, inputs: Any, embedded: Tensor) -> Tensor:
    added = layer.lora_tokens(inputs[0])
    if hasattr(layer, "embed_scale"):  # Gemma's
        added = (added * layer.embed_scale).to(added.dtype)
    if getattr(layer, "reduce_scatter_embeddings", False):
        added = scatter_to_sequence_parallel_region(added.transpose(0, 1).contiguous())
    return embedded + added

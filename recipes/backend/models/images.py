"""What the networks of vision-language models share: an image's embeddings take the place of its placeholder tokens."""

from typing import Any

import torch
from megatron.core.tensor_parallel import scatter_to_sequence_parallel_region
from megatron.core.utils import get_batch_on_this_cp_rank
from torch import Tensor, nn


def placed(is_image: Tensor, values: Tensor, others: Tensor) -> Tensor:
    """`others`, of [batch, sequence, channel], with one of `values` for each placeholder. Any more are not used."""
    places = (~is_image).flatten().to(torch.uint8).argsort(stable=True)[: len(values)]
    filled = others.flatten(0, 1).index_copy(0, places, values[: len(places)].to(others.dtype))
    return torch.where(is_image.unsqueeze(2), filled.view(others.shape), others)


class WithImages(nn.Module):
    """One forward pass for NeMo's networks. Each of theirs counts the placeholders on the host."""

    def see(self, **images: Any) -> Tensor:
        """The [token, channel] embeddings of the batch's images, one image after another."""
        raise NotImplementedError

    def forward(self, tokens: Tensor, labels: Tensor, packed: Any, positions: Any = None, **images: Any) -> Tensor:
        embedded = self._embed(tokens, self.see(**images)) if self.pre_process else None
        return self.language_model(None, positions, packed, decoder_input=embedded, labels=labels)

    def _embed(self, tokens: Tensor, seen: Tensor) -> Tensor:
        words = self.language_model.embedding(input_ids=tokens.clamp(min=0), position_ids=None).transpose(0, 1)
        whole = placed(tokens < 0, seen, words)
        own = get_batch_on_this_cp_rank({"embedded": whole})["embedded"].transpose(0, 1).contiguous()
        return scatter_to_sequence_parallel_region(own) if self.language_model.config.sequence_parallel else own

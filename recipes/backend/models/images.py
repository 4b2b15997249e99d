"""What the networks of vision-language models share: an image's embeddings take the place of its placeholder tokens."""

from typing import Any

import torch
from megatron.core.tensor_parallel import scatter_to_sequence_parallel_region
from megatron.core.utils import get_batch_on_this_cp_rank
from torch import Tensor, nn


class WithImages(nn.Module):
    """One forward pass for NeMo's networks. Each of theirs counts the placeholders on the host."""

    def see(self, **images: Any) -> Tensor:
        """The [token, channel] embeddings of the batch's images, one image after another."""
        raise NotImplementedError

    def forward(self, tokens: Tensor, is_image: Tensor, labels: Tensor, positions: Any = None, **images: Any) -> Tensor:
        embedded = self._embed(tokens, is_image, self.see(**images)) if self.pre_process else None
        return self.language_model(None, positions, None, decoder_input=embedded, labels=labels)

    def _embed(self, tokens: Tensor, is_image: Tensor, seen: Tensor) -> Tensor:
        words = self.language_model.embedding(input_ids=tokens.clamp(min=0), position_ids=None).transpose(0, 1)
        places = (~is_image).flatten().to(torch.uint8).argsort(stable=True)[: len(seen)]
        whole = words.flatten(0, 1).index_copy(0, places, seen.to(words.dtype)).view(words.shape)
        own = get_batch_on_this_cp_rank({"embedded": whole})["embedded"].transpose(0, 1).contiguous()
        return scatter_to_sequence_parallel_region(own) if self.language_model.config.sequence_parallel else own

"""Our attention within packed samples, for transformers' models. Their own takes a mask over the whole sequence."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from recipes.backend.kernels.packed import attend_packed

NAME = "packed"


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, packed: Tensor, **options: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None or query.shape[3] != value.shape[3]:
        raise ValueError("this is not plain attention")
    queries, keys, values = (each.permute(2, 0, 1, 3) for each in (query, key, value))
    output = attend_packed(queries, keys, values, packed, 0, options.get("scaling"))
    return output.unflatten(2, (query.shape[1], -1)).transpose(0, 1).contiguous(), None


def attend_without_a_mask(model: Any) -> None:
    """From now on, the model takes `packed`: each token's place in its sample, on the host."""
    AttentionInterface.register(NAME, _attend)
    model.set_attn_implementation(NAME)

"""Saving tensors for backward when the weights move in between."""

from collections.abc import Callable

from torch import Tensor

from recipes.backend.patches.torch import weight_behind


def follow_weight(tensor: Tensor) -> Callable[[], Tensor]:
    """Save a view of a weight, such as the transpose that `nn.Linear` keeps, as a place in that weight.

    Returns the function that loads it. Any other tensor is saved as it is.

    Double buffering gathers a block again for backward, often into the other slot. A plain view would still point
    into the first, which holds another block by then, and the gradients would be silently wrong.
    """
    weight = weight_behind(tensor)
    if weight is None:
        kept = tensor.detach()  # an output that held itself would never be freed
        return lambda: kept
    if weight is tensor:
        return lambda: weight
    shape, stride, offset = tensor.shape, tensor.stride(), tensor.storage_offset() - weight.storage_offset()
    return lambda: weight.data.as_strided(shape, stride, weight.storage_offset() + offset)

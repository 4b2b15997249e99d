"""Saving tensors for backward when the weights move in between."""

from collections.abc import Callable

from torch import Tensor, UntypedStorage, nn

from recipes.backend.patches.torch import count_gradient_hooks, keeps_gradient_hooks
from recipes.spec.faults import refusal


class FollowWeights:
    """Saves a view of a block's weight, such as the transpose that `nn.Linear` keeps, as a place beside that weight.

    Double buffering gathers a block again for backward, often into the other slot. A plain view would still point
    into the first, which holds another block by then, and the gradients would be silently wrong. A compiled block
    hands back views that do not know their base, so they are known by their storage.
    """

    def __init__(self) -> None:
        self.anchors: dict[UntypedStorage, nn.Parameter] = {}

    def enter(self, block: nn.Module, *unused: object) -> None:
        """Call this once the block is gathered. The weights of one storage all move together."""
        self.anchors = {weight.untyped_storage(): weight for weight in block.parameters()}
        if not keeps_gradient_hooks() and any(map(count_gradient_hooks, block.parameters())):
            message = "this torch can drop a weight's gradient hooks under double buffering and --offload-layers"
            raise refusal("customize", message, "use torch 2.11 or later, or put the hook on the layer")

    def is_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or tensor.untyped_storage() in self.anchors

    def save(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Returns the function that loads the tensor. One that is no weight is saved as it is."""
        if isinstance(tensor, nn.Parameter):
            return lambda: tensor
        weight = self.anchors.get(tensor.untyped_storage())
        if weight is None:
            kept = tensor.detach()  # an output that held itself would never be freed
            return lambda: kept
        shape, stride, offset = tensor.shape, tensor.stride(), tensor.storage_offset() - weight.storage_offset()
        return lambda: weight.data.as_strided(shape, stride, weight.storage_offset() + offset)

"""--quantize: the layers of the blocks hold their frozen matrices packed, and unpack one when they use it."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import nn

from recipes.backend.kernels.linear import through_linear
from recipes.backend.kernels.quantized import GROUP, PACKED, unpack
from recipes.backend.transforms.recompute import recomputing

LINEAR_LAYERS = (nn.Linear, ColumnParallelLinear, RowParallelLinear)
KEPT_EXACT = re.compile(r"(^|\.)(router|gate)\.|bias$")  # a small error in a router sends tokens to other experts


def quantizable(block: nn.Module) -> Iterator[nn.Parameter]:
    """The matrices of a block's linear layers and experts."""
    for name, weight in block.named_parameters():
        layer = block.get_submodule(name.rpartition(".")[0])
        is_transposed = type(layer).__name__ == "Conv1D"  # GPT-2's, which becomes a linear layer once it is built
        is_linear = isinstance(layer, LINEAR_LAYERS) or is_transposed or "experts." in name
        if (
            is_linear
            and weight.ndim > 1
            and weight.shape[0 if is_transposed else -1] >= GROUP
            and not KEPT_EXACT.search(name)
        ):
            yield weight


def use_packed(block: nn.Module, format: str, columns: dict[nn.Parameter, int]) -> None:
    """Make the layers unpack these parameters, each of which had so many `columns`."""
    for layer in block.modules():
        if own := {name: weight for name, weight in layer.named_parameters(recurse=False) if weight in columns}:
            for name, weight in own.items():
                delattr(layer, name)
                layer.register_parameter(name + PACKED, weight)
            layer.packed_format, layer.packed_columns = format, {name: columns[each] for name, each in own.items()}
            kind: Any = type(layer)
            layer.__class__ = _unpacking(kind, tuple(own))


@cache
def _unpacking(kind: Any, names: tuple[str, ...]) -> type:
    """A subclass in which these names give the unpacked matrices."""

    def unpacked(name: str) -> property:
        return property(
            lambda self: unpack(getattr(self, name + PACKED), self.packed_format, self.packed_columns[name])
        )

    # Linear layers multiply through `linear`. Experts are recomputed, or backward would keep their unpacked matrices.
    base = through_linear(kind) if issubclass(kind, LINEAR_LAYERS) else recomputing(kind)
    return type(f"Packed{kind.__name__}", (base,), {name: unpacked(name) for name in names})

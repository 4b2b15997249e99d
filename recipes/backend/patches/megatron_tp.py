"""Megatron's tensor parallelism, in a compiled block."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, mappings
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed import _functional_collectives as collectives

from recipes.backend.patches import Changes, Patch

# Each returns a new tensor.
_EXCHANGES: dict[str, Callable[[Tensor, ProcessGroup], Tensor]] = {
    "_reduce": lambda x, group: collectives.all_reduce(x, "sum", group),
    "_gather_along_first_dim": lambda x, group: collectives.all_gather_tensor(x, 0, group),
    # torch 2.11 can trace a gather only along the first axis.
    "_gather_along_last_dim": lambda x, group: torch.cat(collectives.all_gather_tensor(x, 0, group).split(len(x)), -1),
    "_reduce_scatter_along_first_dim": lambda x, group: collectives.reduce_scatter_tensor(x, "sum", 0, group),
}


@cache
def traceable_tensor_parallel(linear: Callable[..., Tensor], column_linear: Callable[..., Tensor]) -> Patch:
    """Megatron's collectives write in place, and its products keep state between passes. torch can trace neither."""

    def exchanging(usual: Callable, traceable: Callable) -> Callable:
        def exchange(x: Tensor, group: ProcessGroup, *args: Any, **kwargs: Any) -> Tensor:
            if torch.compiler.is_compiling() and group.size() > 1:
                return traceable(x.contiguous(), group)
            return usual(x, group, *args, **kwargs)

        return exchange

    def multiplying(usual: Callable) -> Callable:
        def multiply(self: Any, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
            if not torch.compiler.is_compiling():
                return usual(self, input, weight, **options)
            if options["sequence_parallel"] or options["allreduce_dgrad"]:
                parts = self.tp_group.size() if options["sequence_parallel"] else 1
                return column_linear(input, weight, options["bias"], parts)
            return linear(self, input, options["bias"])

        return multiply

    def group_or_usual(group: ProcessGroup | None) -> ProcessGroup:  # Megatron's warns, which cannot be traced either
        return group or parallel_state.get_tensor_model_parallel_group(check_initialized=False)

    def changes() -> Changes:
        yield mappings, "get_tensor_model_parallel_group_if_none", group_or_usual
        yield from ((mappings, name, exchanging(getattr(mappings, name), each)) for name, each in _EXCHANGES.items())
        for layer in (ColumnParallelLinear, RowParallelLinear):
            yield layer, "_forward_impl", multiplying(layer._forward_impl)

    return Patch(changes)

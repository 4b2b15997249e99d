"""Stands in for torch's compiler. A graph is traced and partitioned as it would be, and then only allocates.

What is kept for backward is thus the compiler's own choice. Within a pass, a result takes memory unless it and all that
read it can be fused, which is what the partitioner assumes of Inductor.
"""

from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from recipes.backend.patches import Changes, Patch
from recipes.backend.patches.fake.compiler import is_fusible, partitioning_backend


def _is_part(node: fx.Node) -> bool:
    """Whether it lies in the memory of its first argument."""
    return getattr(node.target, "is_view", False) or node.target is getitem


def _is_read_whole(node: fx.Node) -> bool:
    return any(_is_read_whole(user) if _is_part(user) else not is_fusible(user) for user in node.users)


def _is_returned(node: fx.Node) -> bool:
    return any(user.op == "output" or (_is_part(user) and _is_returned(user)) for user in node.users)


class _Allocations:
    """Gives each node the memory of its result, until its last use. A fused node only holds on to what it reads."""

    def __init__(self, graph: fx.Graph) -> None:
        self.inputs = graph.find_nodes(op="placeholder")
        *self.nodes, self.output = (node for node in graph.nodes if node.op != "placeholder")
        self.last_use = {read: node for node in graph.nodes for read in (node, *node.all_input_nodes)}
        self.holding: set[fx.Node] = set()
        for node in self.nodes:
            if not _is_part(node):
                holds = is_fusible(node) and not _is_read_whole(node)
            else:  # one of several results is freed by itself, and a view is made only if the caller gets it
                holds = node.args[0] in self.holding or (node.target is not getitem and not _is_returned(node))
            if holds:
                self.holding.add(node)

    def __call__(self, inputs: list[Any]) -> Any:
        values = {node: value for node, value in zip(self.inputs, inputs, strict=True) if node.users}
        inputs.clear()
        for node in self.nodes:
            if node in self.holding:
                values[node] = [values[each] for each in node.all_input_nodes]
            elif _is_part(node):
                values[node] = node.target(*fx.map_arg(node.args, values.get), **node.kwargs)
            else:
                values[node] = _like(node.meta.get("val"))
            for read in (node, *node.all_input_nodes):
                if self.last_use[read] is node:
                    del values[read]
        return fx.map_arg(self.output.args[0], values.get)


def _like(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype)
    return [_like(each) for each in value] if isinstance(value, list | tuple) else value


@Patch
def allocating_compiler() -> Changes:
    """Each graph is traced for the sizes at hand."""
    usual, backend = torch.compile, partitioning_backend(_Allocations)

    def compile(function: Any = None, fullgraph: bool = False, **unused: Any) -> Any:
        return usual(function, fullgraph=fullgraph, dynamic=False, backend=backend)

    yield torch, "compile", compile

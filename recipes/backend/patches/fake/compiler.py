"""The parts of torch's compiler that decide what takes memory."""

from collections.abc import Callable
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import get_default_op_list
from torch._inductor.compile_fx import partition_fn
from torch._inductor.decomposition import select_decomp_table

_FUSIBLE = get_default_op_list().fusible_ops


def is_fusible(node: fx.Node) -> bool:
    """Whether the partitioner takes an operation for one that fuses. Its list has no public name."""
    return getattr(node.target, "overloadpacket", None) in _FUSIBLE


def partitioning_backend(runner: Callable[[fx.Graph], Callable]) -> Callable:
    """A backend that cuts forward from backward as Inductor does. torch's own has no way to choose what runs them."""

    def compiler(graph: fx.GraphModule, inputs: Any) -> Callable:
        run: Any = runner(graph.graph)
        run._boxed_call = True  # it empties its list of inputs, so that each is freed after its last use
        return run

    return aot_autograd(fw_compiler=compiler, decompositions=select_decomp_table, partition_fn=partition_fn)

"""Collectives in a group of one rank, which Megatron makes for each kind of parallelism that is not in use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from recipes.backend.patches import Changes, Patch
from recipes.backend.patches.torch import tensors_in

# ProcessGroup's methods, under their old and new names. The second kind takes outputs, and then inputs.
IN_PLACE = ("allreduce", "allreduce_coalesced", "reduce", "broadcast", "barrier")
COPYING = (
    "allgather",
    *("_allgather_base", "all_gather_single", "allgather_into_tensor_coalesced", "all_gather_single_coalesced"),
    *("_reduce_scatter_base", "reduce_scatter_single"),
    *("reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"),
)


class _Queued:
    """Stands for a collective's handle. Whoever waits for it may be on another stream."""

    def __init__(self) -> None:
        self.event = torch.cuda.current_stream().record_event()

    def wait(self, *unused: Any) -> bool:
        torch.cuda.current_stream().wait_event(self.event)
        return True

    def is_completed(self) -> bool:
        return self.event.query()


def _scales(options: Any) -> bool:
    return hasattr(options, "reduceOp") and options.reduceOp == ReduceOp.PREMUL_SUM


def _copy(outputs: Tensor | list, inputs: Tensor | list) -> None:
    for output, source in zip(tensors_in(outputs), tensors_in(inputs), strict=True):
        if output.data_ptr() != source.data_ptr():
            output.detach().copy_(source.detach().reshape(output.shape))


@Patch
def no_communicators_for_one_rank() -> Changes:
    """NCCL connects a group of one rank like any other, and takes 450 MB of an H100 for it. A step uses four such.

    Such a collective changes nothing, or is a copy.
    """

    def alone(usual: Callable, copies: bool) -> Callable:
        def collective(group: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            if group.size() > 1 or any(map(_scales, args)):
                return usual(group, *args, **kwargs)
            if copies:
                _copy(*args[:2])
            return _Queued()

        return collective

    for name in IN_PLACE + COPYING:
        if usual := getattr(ProcessGroup, name, None):
            yield ProcessGroup, name, alone(usual, copies=name in COPYING)

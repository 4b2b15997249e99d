"""Builds a network on the device a block at a time. Under FSDP, no rank ever holds all the blocks.

Every rank draws the same first values. Once a block is made, a rank keeps its share of each matrix, and the matrix
itself is left hollow until FSDP has laid out its buffers. The meta device would do too, but Megatron then needs a
`reset_parameters` that most of these layers lack.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from megatron.core import parallel_state
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

SHARE = "share_of_first_values"  # the attribute of a hollow parameter that holds it


class ShardedInit:
    def __init__(self, dtype: torch.dtype, shards: bool, keeps: bool) -> None:
        """Without `shards`, matrices only take their type early. Without `keeps`, a checkpoint is to fill them."""
        self.dtype, self.shards, self.keeps = dtype, shards, keeps
        self.hollow: set[nn.Parameter] = set()
        self.scratch: Tensor | None = None  # the memory that hollow parameters all lie on

    @contextmanager
    def of_blocks(self, block_types: tuple[type, ...]) -> Iterator[None]:
        """Shed each block that is made in here. It is finished when another block gets its first layer."""
        unfinished: list[nn.Module] = []

        def finish() -> None:
            for parameter in unfinished.pop().parameters() if unfinished else ():
                if parameter.ndim > 1 and parameter not in self.hollow:
                    self._shed(parameter)

        def notice(parent: nn.Module, name: str, child: nn.Module) -> None:
            if isinstance(parent, block_types) and parent not in unfinished:
                finish()
                unfinished.append(parent)

        with register_module_module_registration_hook(notice):
            yield
        finish()

    def keep(self, parameter: nn.Parameter | None) -> None:
        """Call this right after writing a parameter, since the next one that is written may lie on the same memory."""
        if self.keeps and parameter is not None and parameter in self.hollow:
            group, values = _group(), parameter.detach().flatten()
            share = values.new_zeros(-(-len(values) // group.size()), dtype=self.dtype)
            own = values[group.rank() * len(share) :][: len(share)]
            share[: len(own)] = own
            setattr(parameter, SHARE, share)

    def _shed(self, parameter: nn.Parameter) -> None:
        if not self.shards:
            parameter.data = parameter.data.to(self.dtype)
            return
        self.hollow.add(parameter)
        self.keep(parameter)
        if self.scratch is None or len(self.scratch) < parameter.numel():
            self.scratch = parameter.data.new_zeros(parameter.numel(), dtype=self.dtype)
        parameter.data = self.scratch[: parameter.numel()].view(parameter.shape)


def first_values(parameter: nn.Parameter) -> Tensor | None:
    """The whole of a hollow parameter, gathered from the ranks' shares, which are then dropped."""
    if (share := vars(parameter).pop(SHARE, None)) is None:
        return None
    share = share.cuda()  # Transformer Engine's layers can be made on the host
    whole = share.new_empty(len(share) * _group().size())
    torch.distributed.all_gather_into_tensor(whole, share, group=_group())
    return whole[: parameter.numel()]


def _group() -> torch.distributed.ProcessGroup:
    return parallel_state.get_data_parallel_group(with_context_parallel=True)

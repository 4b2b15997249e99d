"""Builds a network on the device a block at a time, so that no rank holds all the blocks at their full size.

Every rank draws the same first values. Once a block is made, a rank keeps each matrix as it will store it: packed under
--quantize, its share under FSDP, and on the host under --swap-blocks. The matrix itself is left hollow until the
network is complete. The meta device would do too, but Megatron then needs a `reset_parameters` that most layers lack.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

import torch
from megatron.core import parallel_state
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from recipes.backend.kernels.quantized import pack, packed_shape
from recipes.backend.transforms.quantize import quantizable, use_packed
from recipes.spec.plan import Plan

SHARE = "share_of_first_values"  # the attribute of a hollow parameter that holds it


class ShardedInit:
    def __init__(self, plan: Plan, dtype: torch.dtype, keeps: bool) -> None:
        """Without `keeps`, a checkpoint is to fill the matrices."""
        self.dtype, self.keeps = dtype, keeps
        self.shards, self.format, self.swaps = plan.sharding.fsdp, plan.tuning.quantize, plan.memory.swap_blocks
        self.packed: set[nn.Parameter] = set()
        self.hollow: set[nn.Parameter] = set()
        self.scratch: Tensor | None = None  # the memory that hollow parameters all lie on

    @contextmanager
    def of_blocks(self, block_types: tuple[type, ...]) -> Iterator[None]:
        """Shed each block that is made in here. It is finished when another block gets its first layer."""
        unfinished: list[nn.Module] = []

        def finish() -> None:
            for block in unfinished:
                self.packed.update(quantizable(block) if self.format else ())
                for parameter in block.parameters():
                    if parameter.ndim > 1 and parameter not in self.hollow:
                        self._shed(parameter)
            unfinished.clear()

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
            values = parameter.detach().to(self.dtype)
            values = (pack(values, str(self.format)) if parameter in self.packed else values).flatten()
            ranks, rank = (_group(parameter).size(), _group(parameter).rank()) if self.shards else (1, 0)
            share = values.new_zeros(-(-len(values) // ranks))
            own = values[rank * len(share) :][: len(share)]
            share[: len(own)] = own
            setattr(parameter, SHARE, share.cpu() if self.swaps else share)

    def finish(self, block: nn.Module, is_swapped: bool) -> None:
        """Give a block's matrices their stored shape. FSDP then finds them memory, and without it this does."""
        columns = {each: each.shape[-1] for each in block.parameters() if each in self.packed}
        for parameter in filter(self.hollow.__contains__, block.parameters()):
            if parameter in self.packed:
                shape = packed_shape(parameter.shape, str(self.format), self.dtype)
                parameter.data = parameter.data.view(-1)[: prod(shape)].view(shape)
            if not self.shards:
                values = vars(parameter).pop(SHARE, parameter.data).view(parameter.shape)
                parameter.data = values if is_swapped else values.to(parameter.device, copy=True)
        if self.format:
            use_packed(block, self.format, columns)

    def _shed(self, parameter: nn.Parameter) -> None:
        if not (self.shards or self.format or self.swaps):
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
    whole = share.new_empty(len(share) * _group(parameter).size())
    torch.distributed.all_gather_into_tensor(whole, share, group=_group(parameter))
    return whole[: parameter.numel()]


def _group(parameter: nn.Parameter) -> torch.distributed.ProcessGroup:
    """The ranks that have the same parameter."""
    if not getattr(parameter, "allreduce", True):  # Megatron's mark of an expert under EP
        return parallel_state.get_expert_data_parallel_group()
    return parallel_state.get_data_parallel_group(with_context_parallel=True)

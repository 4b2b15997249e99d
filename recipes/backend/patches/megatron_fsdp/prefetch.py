"""Prefetch, under double buffering, the block that really runs next."""

from typing import Any

from megatron.core.distributed.fsdp.src.megatron_fsdp import MegatronFSDP
from torch import nn


class TracedPrefetch:
    """Follows the order of the last forward and backward pass.

    Megatron prefetches in the order in which blocks were constructed. A UNet, a model with two towers and a frozen
    tower all run in another order, and a wrong guess keeps one of the two slots until the pool runs dry.
    """

    def __init__(self, fsdp: MegatronFSDP) -> None:
        self.fsdp, self.buffer = fsdp, fsdp.param_and_grad_buffer
        self.last_pass: list[list[nn.Parameter]] = []
        self.this_pass: list[list[nn.Parameter]] = []
        self.ahead: list[nn.Parameter] = []  # the block that has been prefetched
        self.gather = fsdp.all_gather_and_wait_parameters_ready
        fsdp.all_gather_and_wait_parameters_ready = self._gather

    def start_pass(self) -> None:
        for param in self.ahead:  # a pass that ended early never used it
            self.fsdp.all_gather_pipeline.release_bucket(self.buffer.param_to_param_group[param])
        self.ahead = []
        self.last_pass, self.this_pass = self.this_pass, []

    def _gather(self, params: list[nn.Parameter], wait_bucket_ready: bool = True, **guess: Any) -> None:
        self.gather(params, prefetch=False, wait_bucket_ready=False)
        if params and wait_bucket_ready and self._is_block(params[0]):
            self.this_pass.append(params)
            self.ahead = []
            # A pass that began with another block, such as another expert's, goes another way.
            if len(self.this_pass) < len(self.last_pass) and self.this_pass[0][0] is self.last_pass[0][0]:
                self.ahead = self.last_pass[len(self.this_pass)]
                self.fsdp.all_gather_pipeline.all_gather_params(self.ahead)
        if wait_bucket_ready:
            for bucket in {self.buffer.param_to_param_group[param] for param in params}:
                self.fsdp.all_gather_pipeline.wait_bucket_ready(bucket)

    def _is_block(self, param: nn.Parameter) -> bool:
        return self.buffer.parameter_groups[self.buffer.param_to_param_group[param]].fsdp_unit_id is not None

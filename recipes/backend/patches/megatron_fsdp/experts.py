"""FSDP under expert parallelism."""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed.fsdp import mcore_fsdp_adapter
from megatron.core.distributed.fsdp.src.megatron_fsdp import FSDPDistributedIndex, param_and_grad_buffer
from torch.distributed import DeviceMesh, ProcessGroup

from recipes.backend.patches import Changes, Patch


class _WithExperts(FSDPDistributedIndex):
    def __init__(self, device_mesh: DeviceMesh, **options: Any) -> None:
        super().__init__(device_mesh, **options)
        copies, split = (
            parallel_state.get_expert_data_parallel_group(),
            parallel_state.get_expert_tensor_parallel_group(),
        )
        ranks = torch.arange(torch.distributed.get_world_size()).view(copies.size(), -1, split.size())
        ranks = ranks[:, parallel_state.get_expert_model_parallel_rank()].tolist()
        mesh = DeviceMesh.from_group([copies, split], device_mesh.device_type, ranks, mesh_dim_names=("dp_cp", "tp"))
        self.experts = FSDPDistributedIndex(mesh, dp_shard_dim="dp_cp", tp_dim="tp")

    def get_expert_dp_group(self) -> ProcessGroup:
        return self.experts.get_dp_group()

    def get_dp_group(self, is_expert_parallel: bool = False) -> ProcessGroup:
        return self.experts.get_dp_group() if is_expert_parallel else super().get_dp_group()

    def get_fsdp_group(self, is_expert_parallel: bool = False) -> ProcessGroup:
        return self.experts.get_fsdp_group() if is_expert_parallel else super().get_fsdp_group()


@Patch
def mesh_for_experts() -> Changes:
    """FSDP keeps experts in buckets of their own, and asks for the ranks that share them. Its answer is always None."""
    make = param_and_grad_buffer.make_fsdp_dtensor

    def on_its_mesh(*, dist_index: Any, is_expert_param: bool, **options: Any) -> Any:
        return make(dist_index=dist_index.experts if is_expert_param else dist_index, **options)

    if parallel_state.get_expert_model_parallel_world_size() > 1:
        yield mcore_fsdp_adapter, "FSDPDistributedIndex", _WithExperts
        yield param_and_grad_buffer, "make_fsdp_dtensor", on_its_mesh

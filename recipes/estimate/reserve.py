"""What a GPU holds beside the tensors. docs/estimates.md gives the source of each figure; none was measured by us."""

from dataclasses import dataclass

from recipes.estimate.devices import BUILT_IN, Device, devices
from recipes.estimate.state import on_stage
from recipes.spec.parts import PRESET_GPU
from recipes.spec.plan import Plan

MIB = 2**20
# A bare context, as nvidia-smi has shown it, and an assumed quarter as much for the kernels that are loaded later.
CUDA_CONTEXT = 426 * MIB * 5 // 4
CONNECTION = (10 + 2) * MIB  # NCCL's buffers for receiving and for sending, on one channel to one peer
NVLINK_CHANNELS, PCIE_CHANNELS = 32, 2
PCIE_GB_S = 64
MULTICAST = 16 * 2 * MIB  # NVLS takes this for each rank of the node: 16 channels, both ways
CUBLAS = (32 + 1) * MIB  # torch's workspaces for cuBLAS and cuBLASLt, on one thread
SEGMENTS = (2 + 20) * MIB  # the allocator's last segments of small and of middling tensors, which are partly empty
LARGE_TENSORS = 24  # that are assumed to be alive for each block: its activations, master weights and moments


@dataclass(frozen=True)
class Reserve:
    cuda_context: int = 0
    nccl: int = 0
    workspaces: int = 0
    allocator_rounding: int = 0

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def reserve(plan: Plan, stage: int, tensors: int) -> Reserve:
    """What a device of this pipeline stage needs beside so many bytes of tensors."""
    if plan.hardware.is_cpu:
        return Reserve()
    device = devices().get(plan.hardware.gpu, BUILT_IN[PRESET_GPU])
    blocks = sum(count for group, count in on_stage(plan, stage) if group.blocks)
    # A tensor of 10 MiB or more is rounded up to 2 MiB, which wastes 1 MiB on average.
    rounding = SEGMENTS + min(round(blocks * LARGE_TENSORS * MIB), tensors // 10)
    return Reserve(CUDA_CONTEXT, _nccl_bytes(plan, device), 2 * CUBLAS, rounding)  # backward has a thread of its own


def _nccl_bytes(plan: Plan, device: Device) -> int:
    """The buffers of each communicator that a step uses. NCCL connects one only when it is first used."""
    layout, hardware = plan.parallelism, plan.hardware
    has_nvlink = device.link_gb_s > PCIE_GB_S
    connection = CONNECTION * (NVLINK_CHANNELS if has_nvlink else PCIE_CHANNELS)
    can_multicast = has_nvlink and (device.capability or 0) >= 9

    def in_node(ranks: int, stride: int) -> int:
        return min(ranks, max(hardware.gpus_per_node // stride, 1))

    # The ranks of each ring, and how far apart they stand.
    rings = [(hardware.num_gpus, 1), (plan.data_parallel_size * layout.cp, layout.tp)]
    rings += [(layout.tp, 1), (layout.cp, layout.tp), (layout.pp, hardware.num_gpus // layout.pp or 1)]
    peers = min(in_node(*rings[-1]) - 1, 2)  # each is sent to directly; those on other nodes share one buffer
    if layout.ep * layout.etp > 1 and plan.architecture.expert_dimensions():
        experts = layout.ep * layout.etp
        rings += [(layout.etp, 1), (experts, 1), (hardware.num_gpus // layout.expert_replica_size, experts)]
        peers += in_node(layout.ep, layout.etp) - 1
    total = peers * connection
    for ranks, stride in rings:
        near = in_node(ranks, stride)
        total += (connection if ranks > 1 else 0) + (near * MULTICAST if can_multicast and near > 2 else 0)
    return total

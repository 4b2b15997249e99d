"""What a GPU holds beside the tensors. docs/estimates.md gives the source of each figure."""

from dataclasses import dataclass

from recipes.estimate.passes import saved_bytes
from recipes.estimate.state import gradient_growth, queued_gradients
from recipes.spec.accelerators import NVIDIA
from recipes.spec.devices import BUILT_IN, PRESET_GPU, Device, devices, vendor_of
from recipes.spec.plan import Plan

MIB = 2**20
# A bare context, as nvidia-smi has shown it, and an assumed quarter as much for the kernels that are loaded later.
CUDA_CONTEXT = 426 * MIB * 5 // 4
# Measured on an H100: its context with the kernels loaded, and what the driver keeps of the memory that it lists.
LARGE_CONTEXT = (850 + 480) * MIB
CONNECTION = (10 + 2) * MIB  # NCCL's buffers for receiving and for sending, on one channel to one peer
NVLINK_CHANNELS, PCIE_CHANNELS = 32, 2
MULTICAST = 16 * 2 * MIB  # NVLS takes this for each rank of the node: 16 channels, both ways
CUBLAS = (32 + 1) * MIB  # torch's workspaces for cuBLAS and cuBLASLt, on one thread
SEGMENTS = 5 * (2 + 20) * MIB  # the last pages of small and of large tensors are partly empty, on each of five streams
# Free memory between the tensors, as a share of them. These are fitted to traces on the emulated GPU.
FEW_FRAGMENTS, MANY_FRAGMENTS = 0.015, 0.03
OUTGROWN = 4.25  # a large block's gradient fits no gap that small blocks' gradients leave, but freed activations serve


@dataclass(frozen=True)
class Reserve:
    cuda_context: int = 0
    nccl: int = 0
    workspaces: int = 0
    allocator_rounding: int = 0

    @property
    def total(self) -> int:
        return sum(vars(self).values())

    @property
    def outside_torch(self) -> int:
        """The part that torch's allocator does not see, and the emulated GPU does not have."""
        return self.cuda_context + self.nccl


def has_expandable_segments(plan: Plan) -> bool:
    """User buffers and CUDA graphs take their memory from pools, which torch's expandable segments cannot serve."""
    is_nvidia = not plan.hardware.is_cpu and vendor_of(plan.hardware.gpu) == NVIDIA
    return is_nvidia and not (plan.sharding.nccl_ub or plan.kernels.cuda_graphs)


def reserve(plan: Plan, tensors: int) -> Reserve:
    """What a device needs beside so many bytes of tensors."""
    if plan.hardware.is_cpu:
        return Reserve()
    device = devices().get(plan.hardware.gpu, BUILT_IN[PRESET_GPU])
    # Without a pool, FSDP allocates on several streams, and one stream cannot use what another has freed.
    is_orderly = has_expandable_segments(plan) and not queued_gradients(plan)[0]
    outgrown = max(OUTGROWN * growth - saved_bytes(plan, 0), 0) if (growth := gradient_growth(plan)) else 0
    rounding = SEGMENTS + round(tensors * (FEW_FRAGMENTS if is_orderly else MANY_FRAGMENTS) + outgrown)
    context = LARGE_CONTEXT if device.is_hopper_or_later else CUDA_CONTEXT
    return Reserve(context, _nccl_bytes(plan, device), 2 * CUBLAS, rounding)  # backward has a thread of its own


def _nccl_bytes(plan: Plan, device: Device) -> int:
    """The buffers of each communicator that a step uses. NCCL connects one only when it is first used."""
    layout, hardware = plan.parallelism, plan.hardware
    connection = CONNECTION * (NVLINK_CHANNELS if device.has_nvlink else PCIE_CHANNELS)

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
    if size := plan.sharding.fsdp_shard_size:
        rings += [(size, layout.tp), (plan.data_parallel_size * layout.cp // size, layout.tp * size)]
    total = peers * connection
    for ranks, stride in rings:
        near = in_node(ranks, stride)
        total += (connection if ranks > 1 else 0) + (near * MULTICAST if device.can_multicast and near > 2 else 0)
    return total

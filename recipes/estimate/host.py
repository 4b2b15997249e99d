"""What the ranks of a job need of a node beside its GPUs. These are generous allowances, and were not measured."""

from recipes.estimate import checkpoint_bytes
from recipes.estimate.passes import microbatches, offloaded_bytes
from recipes.estimate.peak import peak
from recipes.estimate.sampling import encoding_bytes, held_encoder_bytes, loaded_encoder_bytes
from recipes.estimate.state import fullest_stage, optimizer_bytes, swapped_bytes
from recipes.spec.devices import GB
from recipes.spec.plan import Plan

# For Python, the libraries and the compiler; and for each process that loads batches.
GPU_RANK, CPU_RANK, LOADER = 12 * GB, 4 * GB, 1 * GB
BARE_RANK = 4 * GB  # the least that a rank needs, with no allowance
LEAST_GPU_CORES = 4
LEAST_HOST_GB = 64


def loader_processes(plan: Plan) -> int:
    usual = 0 if plan.hardware.is_cpu else 4  # CPU ranks have no core to spare
    return usual if plan.data.loader_processes is None else plan.data.loader_processes


def cores_per_rank(plan: Plan) -> int:
    """One to train, one for each loader of real data, and on GPUs one for the threads that save and communicate."""
    loaders = loader_processes(plan) if plan.data.path else 0
    return 1 + loaders if plan.hardware.is_cpu else max(2 + loaders, LEAST_GPU_CORES)


def moved_bytes(plan: Plan) -> int:
    """What the ranks of one node keep in host memory in order to spare the GPUs'."""
    stage = fullest_stage(plan)
    each = swapped_bytes(plan, stage) + 2 * offloaded_bytes(plan, stage)  # torch rounds pinned memory up
    each += optimizer_bytes(plan, stage) if plan.memory.offload_optimizer else 0
    return round(plan.hardware.gpus_per_node * each)


def usual_bytes(plan: Plan) -> float:
    """The host memory that the planner counts on for that. A DGX has three times that of its GPUs."""
    return plan.hardware.gpus_per_node * max(2.5 * (plan.hardware.gpu_memory_gb or 0), LEAST_HOST_GB) * GB


def node_bytes(plan: Plan) -> int:
    """The host memory of one node."""
    held, ranks, loaders, size = peak(plan), plan.hardware.gpus_per_node, loader_processes(plan), plan.batch
    each = CPU_RANK + 2 * held.total if plan.hardware.is_cpu else GPU_RANK
    each += loaded_encoder_bytes(plan, on_device=False) if held_encoder_bytes(plan) or encoding_bytes(plan) else 0
    waiting = (microbatches(plan) + 2 * loaders) * size.micro_batch_size * plan.architecture.sample_bytes(plan.data)
    # A save copies the rank's share to the host, and writing it may copy that again.
    saved = 2 * min(checkpoint_bytes(plan), ranks * (held.weights + held.optimizer)) if plan.saving.save else 0
    return round(ranks * (each + loaders * LOADER + waiting) + saved + moved_bytes(plan))

"""What the ranks of a job need of a node beside its GPUs. These are generous allowances, and were not measured."""

from recipes.estimate import checkpoint_bytes
from recipes.estimate.passes import microbatches, work_of
from recipes.estimate.peak import peak
from recipes.spec.devices import GB
from recipes.spec.plan import Plan

# For Python, the libraries and the compiler; and for each process that loads batches.
GPU_RANK, CPU_RANK, LOADER = 12 * GB, 4 * GB, 1 * GB
LEAST_GPU_CORES = 4


def loader_processes(plan: Plan) -> int:
    usual = 0 if plan.hardware.is_cpu else 4  # CPU ranks have no core to spare
    return usual if plan.data.loader_processes is None else plan.data.loader_processes


def cores_per_rank(plan: Plan) -> int:
    """One to train, one for each loader of real data, and on GPUs one for the threads that save and communicate."""
    loaders = loader_processes(plan) if plan.data.path else 0
    return 1 + loaders if plan.hardware.is_cpu else max(2 + loaders, LEAST_GPU_CORES)


def node_bytes(plan: Plan) -> int:
    """The host memory of one node."""
    held, ranks, loaders, size = peak(plan), plan.hardware.gpus_per_node, loader_processes(plan), plan.batch
    each = CPU_RANK + 2 * held.total if plan.hardware.is_cpu else GPU_RANK + held.encoders
    waiting = (microbatches(plan) + 2 * loaders) * size.micro_batch_size * plan.architecture.sample_bytes(plan.data)
    largest_block = max(work.kept.total() for work in work_of(plan).values())
    offloaded = plan.memory.offload_layers * len(plan.architecture.towers) * largest_block * size.micro_batch_size
    # A save copies the rank's share to the host, and writing it may copy that again.
    saved = 2 * min(checkpoint_bytes(plan), ranks * (held.weights + held.optimizer)) if plan.saving.save else 0
    return round(ranks * (each + loaders * LOADER + waiting + offloaded) + saved)

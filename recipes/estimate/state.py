"""Bytes of weights, gradients and optimizer state on one device, as Megatron lays them out."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

from recipes.spec.architecture import Weights
from recipes.spec.devices import GB
from recipes.spec.family import preset_of
from recipes.spec.features.fsdp import shard_size
from recipes.spec.plan import Plan
from recipes.spec.work import FP32

MOMENT_BYTES = {"adamw": 2 * FP32, "adamw8bit": 2 + 2 * FP32 / 256, "muon": FP32}  # for each trained value
UPDATE_BATCH = 2**27  # the optimizer widens bf16 gradients, and fetches offloaded state, about so many at a time
LEAST_FUSED = 2**26  # the dense parameters of a block on one rank
LARGEST_TABLE = 1.5  # in blocks. Two slots of weights and two of gradients then grow by the size of both tables.
# Megatron's limits, in parameters, on what FSDP has under way without double buffering.
QUEUED_GRADIENTS, PREFETCHED_WEIGHTS = 1_000_000_000, 500_000_000


@dataclass(frozen=True)
class StateBytes:
    weights: int
    gradients: int
    optimizer: int
    double_buffer: int

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def weight_bytes(plan: Plan) -> int:
    return FP32 if plan.training.precision == "fp32" else 2


def has_gradient_buffer(plan: Plan) -> bool:
    """One GPU with one micro batch a step sums no gradients, so it can keep each as backward made it, in bf16."""
    sums = plan.hardware.num_gpus > 1 or plan.batch.global_batch_size > plan.batch.micro_batch_size
    needs_fixed_memory = plan.sharding.fsdp or plan.sharding.nccl_ub or plan.kernels.cuda_graphs
    # Adapters' small gradients would leave more in fragments than they save. An offloaded run peaks as it starts.
    saves_nothing = plan.training.precision == "fp32" or plan.tuning.finetune == "lora" or plan.memory.offload_optimizer
    return sums or needs_fixed_memory or saves_nothing


def fused_towers(plan: Plan) -> set[str]:
    """The towers whose linear layers write their gradients straight into the buffer.

    That costs the host more time than small blocks would save. A twin's do it anyway, to rehearse it.
    """
    if not (plan.kernels.compile and has_gradient_buffer(plan)):
        return set()
    least = 0 if preset_of(plan).is_twin else LEAST_FUSED
    trained = (group for group in plan.architecture.groups if group.blocks and is_trained(plan, group))
    return {group.tower for group in trained if local_weights(plan, group)[0] >= least}


def gradient_slots(plan: Plan) -> int:
    """Those of the pool. A block that writes into one needs another beside it, for the block that is being reduced."""
    return 2 if plan.sharding.double_buffer_pool != "all" or fused_towers(plan) else 1


def gradient_bytes(plan: Plan) -> int:
    return FP32 if plan.training.grad_precision == "fp32" and has_gradient_buffer(plan) else 2


def packed_bytes(format: str, width: int) -> float:
    """The bytes of a quantized value, with its share of a scale."""
    return 0.5 + width / 64 if format == "nf4" else 1


def stored_bytes(plan: Plan, group: Weights) -> float:
    """The bytes of each of a group's own weights. --quantize leaves alone the blocks that have no linear layers."""
    format = plan.tuning.quantize
    return packed_bytes(format, weight_bytes(plan)) if format and group.adapted else weight_bytes(plan)


def swapped_share(plan: Plan, group: Weights) -> float:
    """The share of a group's blocks that live on the host."""
    blocks = sum(other.blocks for other in plan.architecture.groups if other.tower == group.tower)
    return min(plan.memory.swap_blocks / blocks, 1) if group.blocks else 0


def is_trained(plan: Plan, group: Weights) -> bool:
    # LoRA holds a tower with adapters still. One without, such as a projector, trains in full.
    adapted = plan.tuning.finetune == "lora" and any(
        other.adapted for other in plan.architecture.groups if other.tower == group.tower
    )
    return not (group.fixed or adapted or group.tower in plan.tuning.freeze)


def adapter_parameters(plan: Plan, group: Weights) -> int:
    tuning = plan.tuning
    if tuning.finetune != "lora" or group.tower in tuning.freeze:
        return 0
    counts = [group.adapted, group.separate] if tuning.lora_separate else [group.adapted]
    has_both = {"attention", "mlp"} <= set(group.adapted.among(tuning.lora_targets))
    shared = group.shared if has_both and not tuning.lora_split_output else 0
    return tuning.lora_rank * (sum(each.of(tuning.lora_targets) for each in counts) - shared)


def on_stage(plan: Plan, stage: int) -> Iterator[tuple[Weights, float]]:
    """The groups of weights on a pipeline stage, and how many times each occurs there."""
    stages = plan.parallelism.pp
    for group in plan.architecture.groups:
        if group.stage == "spread":
            yield group, group.blocks / stages
        elif stage == (0 if group.stage == "first" else stages - 1):
            yield group, max(group.blocks, 1)


def local_weights(plan: Plan, group: Weights) -> tuple[float, float, float]:
    """One block's dense, expert and adapter parameters on one rank, before data parallel sharding."""
    layout = plan.parallelism
    dense = group.whole + group.split / layout.tp
    return dense, group.experts / (layout.ep * layout.etp), adapter_parameters(plan, group) / layout.tp


def local_parameters(plan: Plan, stage: int) -> int:
    return round(sum(sum(local_weights(plan, group)) * count for group, count in on_stage(plan, stage)))


def pooled_blocks(plan: Plan) -> list[Weights]:
    blocks = [group for group in plan.architecture.groups if group.blocks]
    if plan.sharding.double_buffer_pool == "all":
        return blocks
    return [max(blocks, key=lambda group: group.blocks)]  # the first, on a tie


def pooled_tables(plan: Plan) -> list[Weights]:
    """The token embeddings and the output layer, if they take turns in the pool with the blocks.

    Otherwise both stay gathered, so they join it where that frees more than the slots must grow.
    """
    tables = [group for group in plan.architecture.groups if group.is_table and is_trained(plan, group)]
    if not (tables and plan.sharding.fsdp_double_buffer and plan.sharding.double_buffer_pool == "all"):
        return []
    block = max(local_weights(plan, group)[0] for group in pooled_blocks(plan))
    return tables if local_weights(plan, tables[0])[0] <= LARGEST_TABLE * block else []


def pooled_fraction(plan: Plan) -> float:
    blocks = sum(group.parameters for group in plan.architecture.groups if group.blocks)
    return sum(group.parameters for group in pooled_blocks(plan)) / blocks


def _bucket_sizes(plan: Plan, group: Weights) -> tuple[float, float]:
    """How many weights and how many gradients one gathered block has on a rank. Packed weights count as fewer."""
    dense, experts, adapters = local_weights(plan, group)
    weights = (dense + experts) * stored_bytes(plan, group) / weight_bytes(plan) + adapters
    return weights, weights if is_trained(plan, group) else adapters


def _slot_bytes(plan: Plan, groups: list[Weights], of_weights: int = 1, of_gradients: int = 1) -> float:
    """The bytes of so many slots, each for the gathered weights or gradients of any one block of these groups."""
    weights, gradients = map(max, zip(*(_bucket_sizes(plan, group) for group in groups), strict=True))
    return of_weights * weights * weight_bytes(plan) + of_gradients * gradients * gradient_bytes(plan)


def queued_gradients(plan: Plan) -> tuple[float, float]:
    """How many gradients wait for reduction at most, under FSDP without a pool; and their share of all the blocks'."""
    if not _is_sharded(plan) or plan.sharding.fsdp_double_buffer:
        return 0, 0
    sizes = [(_bucket_sizes(plan, group)[1], group.blocks) for group in plan.architecture.groups if group.blocks]
    total, most = sum(size * count for size, count in sizes), max(size for size, _ in sizes)
    queued = min(total, most * (1 + QUEUED_GRADIENTS // max(most, 1)))
    return queued, queued / max(total, 1)


def gradient_growth(plan: Plan) -> float:
    """By how many bytes the largest block's gradient exceeds that of the last block, under FSDP without a pool."""
    if not queued_gradients(plan)[0]:
        return 0
    sizes = [_bucket_sizes(plan, group)[1] for group in plan.architecture.groups if group.blocks]
    return (max(sizes) - sizes[-1]) * gradient_bytes(plan)


def _in_flight_bytes(plan: Plan, groups: list[Weights]) -> float:
    """The bytes that FSDP holds without a pool: gradients that wait for reduction, and prefetched weights."""
    weights = [size for group in groups for size in [_bucket_sizes(plan, group)[0]] * group.blocks]
    queued, _ = queued_gradients(plan)
    # Backward starts on a block, and prefetches from there, before it frees the last one.
    last = max(weights[-1], 1)  # where backward starts, with all activations still there
    ahead = min(sum(weights) - queued, max(last * (2 + ceil(PREFETCHED_WEIGHTS / last)), 2 * max(weights)))
    return ahead * weight_bytes(plan) + queued * gradient_bytes(plan)


def _is_sharded(plan: Plan) -> bool:
    return plan.sharding.fsdp and plan.data_parallel_size * plan.parallelism.cp > 1


def _outside_units(plan: Plan) -> list[Weights]:
    tables = pooled_tables(plan)
    return [group for group in plan.architecture.groups if not group.blocks and group not in tables]


def loose_gradient_bytes(plan: Plan) -> float:
    """FSDP's largest bucket for gradients outside the blocks."""
    outside = _outside_units(plan)
    return _slot_bytes(plan, outside, 0, 1) if outside and _is_sharded(plan) else 0


def gathered_bytes(plan: Plan) -> float:
    """What FSDP holds whole outside its pool: all that is in no block, and the blocks that are under way."""
    if not _is_sharded(plan):
        return 0
    blocks = [group for group in plan.architecture.groups if group.blocks]
    outside = _outside_units(plan)
    if not plan.sharding.fsdp_double_buffer:
        return sum(_slot_bytes(plan, [group]) for group in outside) + _in_flight_bytes(plan, blocks)
    # Here their gradients are reduced a bucket at a time.
    loose = sum(_slot_bytes(plan, [group], 1, 0) for group in outside) + loose_gradient_bytes(plan)
    pooled = pooled_blocks(plan)
    unpooled = [group for group in blocks if group not in pooled]
    return loose + (2 * _slot_bytes(plan, unpooled) if unpooled else 0)


def fp8_weight_bytes(plan: Plan, stage: int) -> float:
    """Transformer Engine's FP8 copies of the blocks' weights, which FSDP does not shard.

    A block keeps one for its backward pass. Where they are cached between microbatches, the transpose stays too.
    """
    if plan.fp8_library != "te":
        return 0
    copies = 1 if plan.sharding.fsdp and not plan.kernels.keep_fp8_transpose_cache else 2
    blocks = ((group, count) for group, count in on_stage(plan, stage) if group.blocks)
    last_tower = plan.architecture.towers[-1]  # a vision tower stays in bf16
    return copies * sum(sum(local_weights(plan, group)) * count for group, count in blocks if group.tower == last_tower)


def _held(plan: Plan, stage: int) -> Iterator[tuple[Weights, float, int, bool]]:
    """A stage's unsharded parameters: their group, their number, the ranks that share them, and if they are LoRA's."""
    dense_copies = shard_size(plan)
    expert_copies = plan.sharding.fsdp_shard_size or max(
        plan.hardware.num_gpus // plan.parallelism.expert_replica_size, 1
    )
    for group, count in on_stage(plan, stage):
        dense, experts, adapters = local_weights(plan, group)
        yield group, dense * count, dense_copies, False
        yield group, experts * count, expert_copies, False
        yield group, adapters * count, dense_copies, True


def optimizer_bytes(plan: Plan, stage: int) -> float:
    """A rank's master weights, moments and moving averages, whether they are on the device or on the host."""
    has_masters = weight_bytes(plan) < FP32 or plan.memory.offload_optimizer
    total, kind = 0.0, plan.optimizer.kind
    for group, values, copies, are_adapters in _held(plan, stage):
        if are_adapters or is_trained(plan, group):
            each = MOMENT_BYTES["adamw" if kind == "muon" and not group.blocks else kind]
            each += FP32 * (has_masters + bool(plan.optimizer.ema))
            total += values * each / (copies if plan.sharding.distributed_optimizer else 1)
    return total


def update_bytes(plan: Plan, stage: int) -> float:
    """What the optimizer holds on the device for a while, when there are no activations.

    Its step widens a batch of bf16 gradients, or fetches a batch of offloaded state. And as an offloaded one is set up
    without FSDP, Megatron copies the trained weights into one buffer.
    """
    if not plan.memory.offload_optimizer:
        return min(optimizer_bytes(plan, stage) / 3, FP32 * UPDATE_BATCH) if gradient_bytes(plan) < FP32 else 0
    is_copied = plan.sharding.distributed_optimizer and not plan.sharding.fsdp
    copied = state_bytes(plan, stage).gradients / gradient_bytes(plan) * weight_bytes(plan) if is_copied else 0
    return max(min(optimizer_bytes(plan, stage), 4 * FP32 * UPDATE_BATCH), copied)


def swapped_bytes(plan: Plan, stage: int) -> float:
    """The weights that a rank keeps on the host. A micro batch copies them in twice: for forward and for backward."""
    if not plan.memory.swap_blocks:
        return 0
    return sum(
        values * stored_bytes(plan, group) * swapped_share(plan, group) / (copies if plan.sharding.fsdp else 1)
        for group, values, copies, are_adapters in _held(plan, stage)
        if not are_adapters
    )


def state_bytes(plan: Plan, stage: int) -> StateBytes:
    sharding, weights, gradients = plan.sharding, -swapped_bytes(plan, stage), 0.0
    for group, values, copies, are_adapters in _held(plan, stage):
        held = values / (copies if sharding.fsdp else 1)
        weights += held * (weight_bytes(plan) if are_adapters else stored_bytes(plan, group))
        gradients += held * gradient_bytes(plan) if are_adapters or is_trained(plan, group) else 0
    optimizer = 0 if plan.memory.offload_optimizer else optimizer_bytes(plan, stage)
    for tower in plan.architecture.towers if plan.memory.swap_blocks and not sharding.fsdp else ():
        blocks = [group for group in plan.architecture.groups if group.blocks and group.tower == tower]
        sizes = (sum(local_weights(plan, group)[:2]) * stored_bytes(plan, group) for group in blocks)
        weights += min(plan.memory.swap_blocks, 2) * max(sizes, default=0)  # the slots
    pool = 0.0
    if sharding.fsdp_double_buffer and _is_sharded(plan):
        pool = _slot_bytes(plan, pooled_blocks(plan) + pooled_tables(plan), 2, gradient_slots(plan))
    return StateBytes(round(weights), round(gradients), round(optimizer), round(pool))


def fullest_stage(plan: Plan) -> int:
    return max(sorted({0, plan.parallelism.pp - 1}), key=lambda stage: state_bytes(plan, stage).total)


def state_within(plan: Plan, share: float) -> bool:
    """Whether the state takes at most this share of the GPU. True where the device's memory is not known."""
    memory_gb = plan.hardware.gpu_memory_gb
    return memory_gb is None or state_bytes(plan, fullest_stage(plan)).total <= share * memory_gb * GB

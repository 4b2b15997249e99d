"""A predicted step time, to rank layouts and to tell hours from days. docs/estimates.md states the model."""

from dataclasses import dataclass, replace

from recipes.estimate.passes import managed, microbatches, work_of
from recipes.estimate.state import (
    fused_towers,
    gradient_bytes,
    has_gradient_buffer,
    is_trained,
    local_weights,
    optimizer_bytes,
    swapped_bytes,
    weight_bytes,
)
from recipes.spec.architecture import Weights
from recipes.spec.devices import GB, Device, devices
from recipes.spec.faults import plural
from recipes.spec.features.fsdp import shard_size
from recipes.spec.plan import Plan
from recipes.spec.work import Work

# The share of a nominal rate that a kernel reaches, here and in a trace. These are assumed, not fitted.
OF_PRODUCTS, OF_MEMORY, OF_LINKS = 0.7, 0.85, 0.8
OF_ATTENTION = {"cudnn": 0.55, "flash": 0.6, "efficient": 0.35}
BEFORE_HOPPER = 0.55  # torch's other two kernels of attention use none of Hopper's instructions
# These are fitted to traces. The first four are the bytes that other kernels move for each byte that products and
# attention write. The last is those of the optimizer's step, for each byte of its state.
COMPILED_BYTES, EAGER_BYTES, ADAPTER_BYTES, FP8_BYTES, UPDATE_BYTES = 7, 16, 4, 6, 4
BLOCK_SECONDS = 0.004  # that the host takes to launch a block's forward and backward kernels, as for SDXL on an H100
UNITS = (("minute", 60, 5400), ("hour", 3600, 2 * 86400), ("day", 86400, float("inf")))


@dataclass(frozen=True)
class StepTime:
    compute: float
    communication: float  # what compute does not hide
    bubble: float

    @property
    def total(self) -> float:
        return self.compute + self.communication + self.bubble


def step_time(plan: Plan, device: Device) -> StepTime:
    layout, count = plan.parallelism, microbatches(plan)
    stages = [_Stage(plan, device, stage) for stage in {0, layout.pp - 1}]
    slowest = max(stages, key=lambda stage: stage.compute + stage.exchanges)
    compute, exchanges = slowest.compute, slowest.exchanges
    if plan.sharding.fsdp:  # for each microbatch, two gathers and a reduction, behind its compute
        waits = count * max(2 * slowest.gather + slowest.reduce - compute, 0)
        waits += max(slowest.across_replicas - compute, 0)  # once a step, behind the last
    else:  # once a step, behind the last microbatch
        waits = max(slowest.gather + slowest.reduce - compute, 0)
    # Swapped blocks come in twice for each microbatch, behind its compute. An offloaded state comes and goes once.
    state, speed = optimizer_bytes(plan, 0), host_bytes_per_second(device)
    waits += count * max(2 * swapped_bytes(plan, 0) / speed - compute, 0)
    waits += 2 * state / speed if plan.memory.offload_optimizer else 0
    update = UPDATE_BYTES * state / bytes_per_second(device)
    return StepTime(
        count * compute + update, count * exchanges + waits, (layout.pp - 1) / layout.vp * (compute + exchanges)
    )


def run_seconds(plan: Plan, first_step: int = 0) -> float | None:
    """The modelled time of a run's steps, with sequences of the mean length. None where the device is not known."""
    if not (device := devices().get(plan.hardware.gpu)):
        return None
    usual = replace(plan, lengths=replace(plan.lengths, longest=plan.lengths.longest and plan.lengths.mean))
    return step_time(usual, device).total * ((plan.saving.stop_after or plan.training.max_steps) - first_step)


def as_duration(seconds: float) -> str:
    count, unit = next((seconds / size, unit) for unit, size, most in UNITS if seconds < most)
    return f"{count:,.1f} {unit}s" if 1 < count < 10 else plural(max(round(count), 1), unit)


def flops_per_second(device: Device, kind: str) -> float:
    """Of a kernel of attention, or of products in a precision."""
    if kind in OF_ATTENTION:
        is_outdated = kind != "cudnn" and device.is_hopper_or_later
        return device.tflops * 1e12 * OF_ATTENTION[kind] * (BEFORE_HOPPER if is_outdated else 1)
    tflops = {"fp8": device.fp8_tflops or device.tflops, "fp32": device.tflops / 2}.get(kind, device.tflops)
    return tflops * 1e12 * OF_PRODUCTS


def _fp8_share(plan: Plan, group: Weights, work: Work) -> float:
    """The share of a group's products that run in FP8. On torch's kernels, routed experts do not."""
    if not (plan.fp8_library and group.blocks and group.tower == plan.architecture.towers[-1]):
        return 0
    count, _ = plan.architecture.expert_dimensions() or (1, 0)
    routed = group.experts * work.experts_per_token / count if plan.fp8_library == "torch" else 0
    return 1 - routed / (routed + group.whole + group.split)


def _kernel_seconds(plan: Plan, device: Device, group: Weights, work: Work) -> tuple[float, float]:
    """For one sample: the seconds of a block's forward and backward kernels, and of recomputing it."""
    in_fp8, usual = _fp8_share(plan, group, work), "fp32" if plan.training.precision == "fp32" else "bf16"
    of_products = 1 / (in_fp8 / flops_per_second(device, "fp8") + (1 - in_fp8) / flops_per_second(device, usual))
    is_flash = work.masked_flops and work.layout.cp > 1  # cuDNN's causal kernel takes no earlier keys
    attention = work.attention_flops / flops_per_second(device, "flash" if is_flash else "cudnn")
    factor = (COMPILED_BYTES if plan.kernels.compile else EAGER_BYTES) + (ADAPTER_BYTES if work.lora_rank else 0)
    other = (factor + FP8_BYTES * in_fp8) * (work.products + work.attended) / bytes_per_second(device)
    forward = work.forward_flops - work.attention_flops
    if not work.backward:
        return forward / of_products + attention + other / 3, 0
    products = (work.flops - work.masked_flops - 3 * work.attention_flops) / of_products
    redone = (forward - (0 if work.needs_last else work.last_flops)) / of_products + other / 3
    again = {"cheap": other / 6, "all-but-attention": redone, "full": redone + attention}
    # Attention's backward pass makes the scores again, so it takes 2.5 times its forward pass.
    return products + 3.5 * attention + other, again.get(plan.memory.recompute, 0)


def bytes_per_second(device: Device) -> float:
    return OF_MEMORY * device.memory_gb_s * GB


def host_bytes_per_second(device: Device) -> float:
    return OF_LINKS * device.host_gb_s * GB


class _Stage:
    """Seconds that a pipeline stage spends on one microbatch, and on moving its weights and gradients once."""

    def __init__(self, plan: Plan, device: Device, stage: int) -> None:
        layout, samples, work = plan.parallelism, plan.batch.micro_batch_size, work_of(plan)
        width, copies = weight_bytes(plan), shard_size(plan)
        expert_copies = plan.sharding.fsdp_shard_size or plan.hardware.num_gpus // layout.expert_replica_size
        replicas = plan.data_parallel_size * layout.cp // copies  # under hybrid sharding
        fused = fused_towers(plan)
        linked = plan.hardware.gpus_per_node * (device.rack_nodes or 1)

        def ring(whole: float, ranks: int, stride: int) -> float:
            """Seconds to gather or scatter `whole` bytes among ranks that stand `stride` apart, over all their network
            cards.
            """
            cards = max(linked // stride, 1)
            speed = device.link_gb_s if ranks <= cards else min(device.link_gb_s, cards * device.network_gb_s)
            return whole * (ranks - 1) / ranks / (OF_LINKS * speed * GB)

        self.compute = self.exchanges = self.gather = self.reduce = self.across_replicas = 0.0
        for group, count, recomputed, _ in managed(plan, stage):
            each, (dense, experts, adapters) = work[group.name], local_weights(plan, group)
            again = recomputed if each.backward and plan.memory.recompute in ("all-but-attention", "full") else 0
            learning = (dense + experts) * is_trained(plan, group) + adapters
            unfused = experts if group.blocks and group.tower in fused else learning
            summed = unfused * (width + 2 * gradient_bytes(plan)) if has_gradient_buffer(plan) else 0
            once, redone = _kernel_seconds(plan, device, group, each)
            kernels = samples * (count * once + recomputed * redone) + count * summed / bytes_per_second(device)
            self.compute += max(kernels, BLOCK_SECONDS * (count + again / 3) if group.blocks else 0)
            held, passes = each.stream * samples * width, count * (2 if each.backward else 1) + again
            whole = held * (layout.tp if layout.sequence_parallel and group.stage == "spread" else 1)
            each_pass = 4 * ring(whole, layout.tp, 1) + ring(each.keys * samples * width, layout.cp, layout.tp)
            if experts:  # to the experts and back, with no ring to share the network cards
                routed, near = held * each.experts_per_token, layout.ep * layout.etp <= linked
                speed = OF_LINKS * (device.link_gb_s if near else device.network_gb_s) * GB
                each_pass += 2 * routed * (1 - 1 / layout.ep) / speed + 2 * ring(routed * layout.etp, layout.etp, 1)
            self.exchanges += passes * each_pass
            if layout.pp > 1 and group.stage == "spread":  # a chunk's input comes, and its gradient goes back
                self.exchanges += 2 * layout.vp * held / (device.network_gb_s * GB)
            moved = count * (ring(dense, copies, layout.tp) + ring(experts, expert_copies, layout.etp * layout.ep))
            trained = (moved if is_trained(plan, group) else 0) + count * ring(adapters, copies, layout.tp)
            self.gather += (moved if plan.sharding.fsdp else trained) * width
            self.reduce += trained * gradient_bytes(plan)
            shard = count * learning / copies * gradient_bytes(plan)
            self.across_replicas += 2 * ring(shard, replicas, layout.tp * copies)

"""FLOPs and activations, from the forward pass that each architecture describes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any

from recipes.estimate.state import (
    adapter_parameters,
    gradient_bytes,
    has_gradient_buffer,
    is_trained,
    local_weights,
    on_stage,
    queued_gradients,
    weight_bytes,
)
from recipes.models.transformer import padded_length
from recipes.spec.architecture import Architecture, Weights
from recipes.spec.features.kernels import Kernels
from recipes.spec.features.parallelism import Parallelism
from recipes.spec.plan import Plan
from recipes.spec.work import FP32, Work, loss_chunks

# Bytes for each value in and out of a trained layer in FP8: its casts and their transposes. Fitted to a trace of Wan.
FP8_COPIES = 5


def work_of(plan: Plan, layout: Parallelism | None = None) -> Mapping[str, Work]:
    """The work of one rank in each group of weights, by the group's name. `layout` defaults to the plan's."""
    layout = layout or plan.parallelism
    within_stage = replace(layout, pp=1, vp=1, ep=min(layout.ep, 2))  # the rest changes no block's work
    tuning = tuple(
        (
            is_trained(plan, group),
            plan.tuning.lora_rank if adapter_parameters(plan, group) else 0,
            group.separate.among(plan.tuning.lora_targets) if plan.tuning.lora_separate else (),
        )
        for group in plan.architecture.groups
    )
    fused = not plan.hardware.is_cpu
    return _work(
        plan.architecture, _at_its_longest(plan), within_stage, weight_bytes(plan), fused, plan.kernels, tuning
    )


def _at_its_longest(plan: Plan[Any, Any]) -> Any:
    """The data's options, with the length of the longest micro batch that it really has."""
    longest = plan.lengths.longest
    return (
        replace(plan.data, seq_length=padded_length(plan, min(longest, plan.data.seq_length))) if longest else plan.data
    )


def _rows(plan: Plan) -> int:
    """The sequences or images of a micro batch."""
    return plan.batch.micro_batch_size * plan.data.rows_per_sample


def _images(plan: Plan[Any, Any], group: Weights) -> float:
    """The work of a group is counted for one image of the largest size. The fullest sequence has this many."""
    most = plan.lengths.most_image_tokens
    return most / plan.architecture.most_image_tokens(plan.data) if most and group.tower != "language" else 1


@lru_cache(maxsize=1024)
def _work(
    model: Architecture,
    data: Any,
    layout: Parallelism,
    width: int,
    fused: bool,
    kernels: Kernels,
    tuning: tuple[tuple[bool, int, tuple[str, ...]], ...],
) -> Mapping[str, Work]:
    work, backward = {}, False
    gathers_keys = kernels.library != "te" or getattr(data, "pack", None) is not None
    learning = {group.tower for group, how in zip(model.groups, tuning, strict=True) if any(how[:2])}
    for group, (trained, lora_rank, separate) in zip(model.groups, tuning, strict=True):
        backward = backward or group.tower in learning  # and so through every later tower
        compiled = kernels.compile and bool(group.blocks)
        frugal = compiled and group.tower in model.frugal_towers
        needs_last = not frugal and (trained or model.norms_outputs or bool(lora_rank and group.adapted.modulation))
        how = lora_rank, separate, compiled, gathers_keys, frugal, needs_last
        work[group.name] = Work(layout, width, fused, trained, backward, *how)
    model.count_work(data, work)
    return work


def flops_per_step(plan: Plan) -> int:
    """The FLOPs of matrix products and convolutions, as torch counts them: causal attention in full, no recompute."""
    work = work_of(plan, Parallelism())
    per_sample = sum(work[group.name].flops * max(group.blocks, 1) for group in plan.architecture.groups)
    return round(per_sample * plan.data.rows_per_sample * plan.batch.global_batch_size)


def managed(plan: Plan, stage: int) -> Iterator[tuple[Weights, float, float, float]]:
    """Each group on a stage with how often it occurs there, and how many of those are recomputed and offloaded."""
    memory, groups = plan.memory, list(on_stage(plan, stage))
    recomputed = 0 if memory.recompute == "none" else memory.recompute_layers or float("inf")
    for group, count in groups:
        # The limits count a tower's blocks in each pipeline chunk. Its kinds of block are taken to share them evenly.
        in_tower = sum(n for other, n in groups if other.blocks and other.tower == group.tower)
        chunks = plan.parallelism.vp if group.stage == "spread" else 1
        share = count / in_tower if group.blocks else 0
        yield group, count, share * min(recomputed * chunks, in_tower), share * min(memory.offload_layers, in_tower)


def _spared(plan: Plan, work: Work) -> float:
    """The bytes that a recomputed block does not keep."""
    if plan.memory.recompute in ("none", "selective"):
        return sum(work.kept[module] for module in plan.memory.recompute_modules)
    kind = plan.memory.recompute if work.compiled else "full"
    if kind == "cheap" and work.frugal:
        return 0
    kept = work.stream * work.width + (0 if kind == "full" else work.attended)
    if kind == "cheap":  # and what context parallel ranks have gathered
        kept += work.products + (work.keys * (work.layout.cp > 1) - work.stream * (not work.needs_last)) * work.width
    return max(work.kept.total() - kept, 0)


def _kept(plan: Plan, work: Work, recomputed: float, blocks: float) -> float:
    """The bytes that a group's first so many blocks keep. It is the first ones that are recomputed."""
    return work.kept.total() * blocks - _spared(plan, work) * min(recomputed, blocks)


def offloaded_bytes(plan: Plan, stage: int) -> float:
    """What waits on the host for the backward pass of one microbatch."""
    work = work_of(plan)
    return _rows(plan) * sum(
        _kept(plan, work[group.name], recomputed, offloaded) * _images(plan, group)
        for group, _, recomputed, offloaded in managed(plan, stage)
    )


def saved_bytes(plan: Plan, stage: int) -> float:
    """What a pipeline stage keeps on the device for the backward pass of one microbatch, without the logits."""
    work, total = work_of(plan), 0.0
    for group, count, recomputed, _ in managed(plan, stage):
        total += _kept(plan, work[group.name], recomputed, count) * _images(plan, group)
    return total * _rows(plan) - offloaded_bytes(plan, stage)


def reused_bytes(plan: Plan, stage: int) -> float:
    """Without a buffer, gradients take the place of activations as backward frees them. These bytes count only once."""
    if has_gradient_buffer(plan):
        return 0
    work, made, growth = work_of(plan), 0.0, [0.0]
    for group, count, recomputed, offloaded in reversed([*managed(plan, stage)]):
        values = group.each * is_trained(plan, group)
        kept = _kept(plan, work[group.name], recomputed, count) - _kept(plan, work[group.name], recomputed, offloaded)
        made += (gradients := values * count * gradient_bytes(plan))
        growth.append(growth[-1] + gradients - kept * _images(plan, group) * _rows(plan))
    return made - max(growth)


def microbatches(plan: Plan) -> int:
    return max(plan.batch.global_batch_size // (plan.batch.micro_batch_size * plan.data_parallel_size), 1)


def activation_bytes(plan: Plan, stage: int) -> float:
    """The activations of all microbatches in flight, and of the blocks that are being recomputed or brought back."""
    layout, work = plan.parallelism, work_of(plan)
    # Forward passes that Megatron's schedules run ahead of the first backward pass.
    ahead = layout.pp - stage if layout.vp == 1 else (2 * (layout.pp - stage - 1) + (layout.vp - 1) * layout.pp + 1)
    in_flight = min(ahead / layout.vp, microbatches(plan))
    restored, gradients_grow = 0.0, not has_gradient_buffer(plan) or queued_gradients(plan)[0] > 0
    for group, count, recomputed, offloaded in managed(plan, stage):
        each = work[group.name]
        brought_back = _spared(plan, each) + each.remade if recomputed else 0
        brought_back += 2 * _kept(plan, each, recomputed, 1) if offloaded else 0  # and those of the block before
        # By then, backward has freed the later blocks' activations, unless new gradients have taken their place.
        freed = 0 if gradients_grow else each.kept.total() * (count - max(recomputed, offloaded)) / layout.vp
        restored = max(restored, (brought_back - freed) * _images(plan, group))
    return saved_bytes(plan, stage) * in_flight + restored * _rows(plan)


def batch_bytes(plan: Plan) -> int:
    """The micro batches on the device: the one in hand, the next, and the two that are loaded ahead of it."""
    return 4 * plan.batch.micro_batch_size * plan.architecture.sample_bytes(plan.data)


def backward_bytes(plan: Plan, stage: int) -> float:
    """The gradients under way in a block: of its own output, and of its widest layer's output, input and weight."""
    work, most = work_of(plan), 0.0
    for group in (group for group, _ in on_stage(plan, stage) if group.blocks):
        each = work[group.name]
        values, weights = each.widest
        # An adapter's product is added in place, but under TP it is made apart and then summed.
        extra = values * _rows(plan) * (0 if not each.lora_rank else 1 if plan.parallelism.tp == 1 else 2)
        if plan.tuning.quantize:  # at another moment, a layer unpacks its matrix, or a layer of experts all of theirs
            extra = max(extra, weights, each.stacked, local_weights(plan, group)[1])
        if plan.fp8_library == "torch" and each.trained:
            extra += (FP8_COPIES * values * _rows(plan) + 2 * weights) / each.width
        most = max(most, ((values + each.stream) * _rows(plan) + extra + (weights if each.trained else 0)) * each.width)
    return most


def head_bytes(plan: Plan, stage: int) -> float:
    """What the loss holds for a trained output layer: its whole gradient, and that of its input in fp32."""
    work = work_of(plan)
    heads = (each for group, _ in on_stage(plan, stage) if (each := work[group.name]).logits[0] and each.trained)
    return sum(each.widest[1] * (each.width + FP32 * _rows(plan) * each.logits[0] / each.logits[1]) for each in heads)


def logit_values(plan: Plan, stage: int) -> float:
    """The logits of one chunk of the loss."""
    work, total = work_of(plan), 0.0
    for group, _ in on_stage(plan, stage):
        per_sample, words = work[group.name].logits
        tokens = per_sample * _rows(plan)
        total += tokens * words / loss_chunks(tokens)
    return total


def kept_logits(plan: Plan) -> float:
    """The logits that a trained output layer keeps for backward, which saves a product.

    It keeps them only if they are at most twice as many as its weights, and the plan recomputes nothing else.
    """
    heads = [each for each in work_of(plan).values() if each.logits[0] and each.trained]
    values = sum(prod(each.logits) for each in heads) * _rows(plan)
    has_room = plan.memory.recompute == "none" and values <= 2 * sum(each.widest[1] for each in heads)
    return values if plan.kernels.compile and has_room else 0

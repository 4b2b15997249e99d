"""The layouts of a plan that pass the checks and fit its GPUs, by predicted step time."""

import heapq
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product, takewhile
from math import gcd
from typing import Any

from recipes.estimate.peak import USABLE, fits
from recipes.estimate.sizer import valid_micro_batches, with_micro_batch
from recipes.estimate.state import has_gradient_buffer, state_within
from recipes.estimate.step_time import StepTime, step_time
from recipes.models.transformer import Language
from recipes.resolving.defaults import with_choices
from recipes.spec.devices import BUILT_IN, PRESET_GPU, Device, devices
from recipes.spec.features.memory import deepest_tower, partial_kinds
from recipes.spec.features.parallelism import REPLICA_AXES, Parallelism
from recipes.spec.plan import Plan
from recipes.spec.rules import broken_rules

MOST_CP = 16
MOST_VP = 5


@dataclass(frozen=True)
class Found:
    plan: Plan
    settings: Mapping[str, Any]  # the options that give it
    time: StepTime


def search(base: Plan, share: float = USABLE, given: Plan | None = None) -> Iterator[Found]:
    """The layouts that fit this share of the GPU, fastest first, each with its best micro batch.

    What was given for `base` stays as it is, and no layout breaks a rule that `given`, or else `base`, does not.
    """
    device, known = devices().get(base.hardware.gpu, BUILT_IN[PRESET_GPU]), broken_rules(given or base, "state-fits")
    # Fitting a draft to the memory can only slow it, so that waits until the draft is the fastest left.
    queue = [(step_time(draft, device).total, n, draft, False) for n, draft in enumerate(_drafts(base, share))]
    heapq.heapify(queue)
    while queue:
        _, n, draft, is_fitted = heapq.heappop(queue)
        if not is_fitted:
            if fitted := _fitted(draft, share, device):
                heapq.heappush(queue, (step_time(fitted, device).total, n, fitted, True))
            continue
        settings = _settings(draft)
        plan = with_choices(base, settings)
        if fits(plan, share) and broken_rules(plan, "state-fits") <= known:
            yield Found(plan, settings, step_time(plan, device))


def _divisors(count: int, most: int) -> list[int]:
    return [divisor for divisor in range(1, min(count, most) + 1) if count % divisor == 0]


def _layouts(base: Plan) -> Iterator[Parallelism]:
    model, gpus, given = base.architecture, base.hardware.num_gpus, base.parallelism
    experts, _ = model.expert_dimensions() or (1, 0)

    def sizes(name: str, count: int, most: int) -> list[int]:
        if base.was_given(name):
            return [getattr(given, name)]
        return [1] if name in model.ruled_out else _divisors(count, most)

    for tp in sizes("tp", gcd(gpus, *model.split_dimensions().values()), base.hardware.gpus_per_node):
        split = given.sequence_parallel if base.was_given("sequence_parallel") else tp > 1
        split = split and "sequence_parallel" not in model.ruled_out
        for pp in sizes("pp", gcd(gpus // tp, model.pipeline_layers), gpus):
            # Beside no interleaving, the finest that is worth its extra transfers.
            chunks = sizes("vp", model.pipeline_layers // pp or 1, MOST_VP if pp > 1 else 1)
            etp = given.etp if base.was_given("etp") or experts == 1 else tp
            left = max(gpus // (tp * pp), 1)
            spread = sizes("ep", gcd(experts, gpus // (etp * pp)), experts)
            for vp, cp, ep in product(sorted({*chunks[:1], *chunks[-1:]}), sizes("cp", left, MOST_CP), spread):
                yield Parallelism(tp, pp, vp, cp, ep, etp, split)


def _drafts(base: Plan, share: float) -> Iterator[Plan]:
    """Each layout whose state fits, at its best: with its largest micro batch, and no recompute that was not given."""
    gpus = base.hardware.num_gpus
    memory = base.memory if _saving_is_given(base) else replace(base.memory, recompute="none")
    for layout in _layouts(base):
        if gpus % layout.replica_size or gpus % layout.expert_replica_size:
            continue
        free = [False, True] if layout.pp == layout.ep == 1 and gpus > layout.tp else [False]
        is_chosen = base.was_given("fsdp") or base.sharding.fsdp_double_buffer or base.sharding.fsdp_shard_size
        for fsdp in [base.sharding.fsdp] if is_chosen else free:
            draft = replace(base, parallelism=layout, sharding=replace(base.sharding, fsdp=fsdp), memory=memory)
            if (sizes := _micro_batches(draft)) and state_within(draft := with_micro_batch(draft, sizes[-1]), share):
                yield draft


def _saving_is_given(plan: Plan) -> bool:
    return any(map(plan.was_given, ("recompute", "recompute_layers", "recompute_modules")))


def _micro_batches(draft: Plan) -> list[int]:
    sizes = valid_micro_batches(draft)
    if draft.was_given("micro_batch_size"):
        return [count for count in sizes if count == draft.batch.micro_batch_size]
    return sizes[:1] if draft.parallelism.pp > 1 else sizes  # a larger one would widen the bubble


def _fitted(draft: Plan, share: float, device: Device) -> Plan | None:
    """The draft with the largest micro batch that fits. If none does, the fastest way to recompute that fits."""
    if (plain := _with_largest_batch(draft, share)) or _saving_is_given(draft):
        return plain
    whole = _with_largest_batch(replace(draft, memory=replace(draft.memory, recompute="full")), share)
    # Recomputing less fills the room that is left. That must not be the last of the GPU's, nor bought with the host's.
    if not whole or share > USABLE or whole.memory.swap_blocks or whole.memory.offload_layers:
        return whole
    lighter = (replace(draft, memory=replace(draft.memory, recompute=kind)) for kind in partial_kinds(draft))
    found = [whole, *filter(None, (_with_largest_batch(each, share) for each in lighter))]
    if isinstance(draft.architecture, Language):  # the first blocks of others are unlike the rest
        found += [_with_fewest_recomputed(with_micro_batch(each, _micro_batches(draft)[0]), share) for each in found]
    return min(found, key=lambda each: step_time(each, device).total)


def _with_largest_batch(draft: Plan, share: float) -> Plan | None:
    if not has_gradient_buffer(draft) and fits(draft, share):  # where smaller micro batches may need more
        return draft
    sized = (with_micro_batch(draft, count) for count in _micro_batches(draft))
    return [None, *takewhile(lambda each: fits(each, share), sized)][-1]


def _with_fewest_recomputed(plan: Plan, share: float) -> Plan:
    def recomputing(count: int) -> Plan:
        return replace(plan, memory=replace(plan.memory, recompute_layers=count))

    counts = range(deepest_tower(plan))
    fewest = bisect_left(counts, True, 1, key=lambda count: fits(recomputing(count), share))
    return recomputing(fewest) if fewest in counts else plan


def _settings(draft: Plan) -> dict[str, Any]:
    names = [name for name in REPLICA_AXES if name not in draft.architecture.ruled_out]
    if "pp" in names:
        names.append("vp")
    if draft.architecture.expert_dimensions():
        names += ["ep", "etp"]
    names += ["fsdp", "recompute", *["recompute_layers"] * bool(draft.memory.recompute_layers)]
    settings = draft.settings
    return {name: settings[name] for name in (*names, "micro_batch_size", "global_batch_size")}

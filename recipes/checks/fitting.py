"""Choosing the options that were left unset so that a plan fits its GPUs; and, failing that, what else would fit."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, combinations
from operator import or_

from recipes.checks.search import search
from recipes.estimate.host import moved_bytes, usual_bytes
from recipes.estimate.peak import USABLE, fits
from recipes.estimate.sampling import held_encoder_bytes, loaded_encoder_bytes
from recipes.files.memo import from_memory
from recipes.resolving.defaults import FSDP_NEEDS, revised, with_choices
from recipes.spec.data import Captioned, Text
from recipes.spec.faults import Change, Fix
from recipes.spec.features.memory import deepest_tower, partial_kinds
from recipes.spec.features.parallelism import Parallelism
from recipes.spec.features.recording import SAMPLE_OPTIONS
from recipes.spec.fixes import advice, any_of
from recipes.spec.plan import P, Plan

# Given options that can stand in the way of a fit, in groups that go together. None of them bears on the losses.
OBSTACLES = (
    ("micro_batch_size",),
    ("recompute", "recompute_layers", "recompute_modules", "offload_layers"),
    ("swap_blocks", "offload_optimizer"),
    FSDP_NEEDS,
    ("encode_once",),
    ("tp", "pp", "vp", "cp", "ep", "etp", "sequence_parallel", "fsdp_double_buffer"),
    ("fsdp_shard_size",),
)
LEAST_SEQUENCE, LEAST_SIDE = 1024, 512  # below which no suggestion goes


def fitted(plan: P) -> P:
    """The plan, if it fits; or else its fastest variant that does, with all that was given. Failing that, the plan."""
    if not plan.memory.memory_check or plan.hardware.is_cpu or any(plan.architecture.flaws()):
        return plan
    with from_memory():
        for share in (USABLE, 1):  # with room to spare, if that can be had
            for variant in _variants(plan):
                if fits(variant, share):
                    return _with_less_recompute(variant)
                if found := next(search(variant, share), None):
                    return plan.like(found.plan)
        return _with_host_memory(plan) or plan


def _with_less_recompute(plan: P) -> P:
    """Some presets recompute whole blocks by default. They keep what there is room for."""
    is_default = plan.memory.recompute == "full" and plan.origin("recompute") == "default"
    kinds = ["none", *partial_kinds(plan)] if is_default else []
    return next(filter(fits, (with_choices(plan, {"recompute": kind}) for kind in kinds)), plan)


def _with_host_memory(plan: P) -> P | None:
    """The plan with the least on the host that makes it fit. That costs copies, so it comes after all else."""
    *_, base = _variants(plan)
    blocks = deepest_tower(replace(base, parallelism=Parallelism()))
    steps: list[Change] = [{"offload_optimizer": True}, {"offload_layers": blocks}]
    if plan.tuning.finetune == "lora":  # whose optimizer is small
        steps = [{"swap_blocks": blocks}, *reversed(steps)]
    ladder = list(accumulate((step for step in steps if not any(map(plan.was_given, step))), or_))

    def tried(choices: Change, share: float) -> P | None:
        found = next(search(with_choices(base, choices), share, plan), None)
        variant = found and plan.like(found.plan)
        variant = _with_fewest_swapped(variant, share) if variant and "swap_blocks" in choices else variant
        return variant if variant and moved_bytes(variant) <= usual_bytes(variant) else None

    # The last step saves the most, but only the first may allow a pipeline.
    if not any(next(search(with_choices(base, each), 1, plan), None) for each in (*ladder[-1:], *ladder[:-1][:1])):
        return None
    return next(filter(None, (tried(choices, share) for share in (USABLE, 1) for choices in ladder)), None)


def _with_fewest_swapped(plan: P, share: float) -> P:
    frugal = {"recompute": "full", "micro_batch_size": 1}
    plan = with_choices(plan, {name: value for name, value in frugal.items() if not plan.was_given(name)})
    counts = range(plan.memory.swap_blocks)
    fewest = bisect_left(counts, True, 1, key=lambda count: fits(with_choices(plan, {"swap_blocks": count}), share))
    return with_choices(plan, {"swap_blocks": fewest})


def _variants(plan: P) -> Iterator[P]:
    yield plan
    # Samples that a --customize brings or changes would not be among those that were encoded.
    if held_encoder_bytes(plan) and not (plan.was_given("encode_once") or plan.custom.customize):
        yield with_choices(plan, {"encode_once": True})


def ways_to_fit(plan: Plan) -> Fix:
    """The mildest changes that fit these GPUs. More GPUs are a change only if there is none, and else advice."""
    with from_memory():
        if same_losses := next(filter(None, (_freed(plan, names) for names in _obstacles(plan))), None):
            return any_of([same_losses], plan.settings)
        less_work = [found for kind in _less_work(plan) if (found := next(_fitting(plan, kind), None))]
        counts = ({"num_gpus": plan.hardware.num_gpus << times} for times in range(1, 8))
        more_gpus = any_of([found] if (found := next(_fitting(plan, counts), None)) else [], plan.settings)
    return any_of(less_work, plan.settings) | advice(str(more_gpus)) if less_work else more_gpus


def _obstacles(plan: Plan) -> Iterator[list[str]]:
    """The given options that could be freed: one group at a time, then two, and so on."""
    groups = [given for group in OBSTACLES if (given := list(filter(plan.was_given, group)))]
    for count in range(1, len(groups) + 1):
        yield from ([name for group in chosen for name in group] for chosen in combinations(groups, count))


def _freed(plan: Plan, names: list[str], change: Change | None = None) -> Change | None:
    """`change`, with the values of these options at which the plan then fits. None if there are none."""
    change = change or {}
    devices = {} if "num_gpus" in change else {"num_gpus": plan.hardware.num_gpus}
    freed = revised(plan, {**devices, **dict.fromkeys(names), **change}, keeps_choices=False)
    if not fits(found := fitted(replace(freed, memory=replace(freed.memory, memory_check=True)))):
        return None
    before, after = plan.settings, found.settings
    is_unset = (None, (), 0, False)
    moved = {name: after[name] for name in names if after[name] != before[name]}
    return {**change, **{name: None if value in is_unset else value for name, value in moved.items()}}


def _fitting(plan: Plan, changes: Iterator[Change]) -> Iterator[Change]:
    """Those of the changes that fit, with any given options that must go too."""
    everything = [name for group in OBSTACLES for name in group if plan.was_given(name)]
    for change in changes:
        if with_all_freed := _freed(plan, everything, change):
            yield (everything and _freed(plan, [], change)) or with_all_freed


def _less_work(plan: Plan) -> Iterator[Iterator[Change]]:
    """Kinds of change that do less on the same GPUs, each from its mildest."""
    data = plan.data
    if plan.records.sample_prompt:
        yield iter([dict.fromkeys(filter(plan.was_given, SAMPLE_OPTIONS))])
    # Quantizing, from the format that loses least.
    smaller: list[Change] = [{"quantize": format} for format in ("int8", "nf4") if plan.tuning.quantize != "nf4"]
    smaller += [{"quantize": "nf4", "quantize_encoders": True}] if loaded_encoder_bytes(plan) else []
    if plan.tuning.finetune == "lora":
        yield iter(smaller)
    elif plan.optimizer.kind == "adamw":
        yield iter([{"optimizer": "adamw8bit"}])
    if plan.tuning.finetune == "full":
        yield ({"finetune": "lora", **change} for change in [{}, *smaller])
    if isinstance(data, Text):
        yield (
            {"seq_length": shorter} for times in range(1, 12) if (shorter := data.seq_length >> times) >= LEAST_SEQUENCE
        )
    if isinstance(data, Captioned) and not data.encoded:
        step = 4 * getattr(plan.architecture, "pixel_multiple", 16)
        sizes = ([int(side * scale) // step * step for side in (data.height, data.width)] for scale in (0.75, 0.5))
        yield ({"height": height, "width": width} for height, width in sizes if max(height, width) >= LEAST_SIDE)

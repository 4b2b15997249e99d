"""Rules for recompute, offload, and fitting the device."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, product
from math import gcd

from recipes.checks.registry import broken_rules, rule, warning
from recipes.estimate.devices import GB, size
from recipes.estimate.peak import USABLE, fits, peak
from recipes.estimate.sizer import valid_micro_batches
from recipes.estimate.state import fullest_stage, on_stage, state_bytes, state_within
from recipes.files.memo import from_memory
from recipes.resolving.defaults import FSDP_NEEDS, revised
from recipes.spec.faults import Change, Findings, Fix
from recipes.spec.fixes import advice, any_of, drop, use
from recipes.spec.options import flag
from recipes.spec.parts import REPLICA_AXES, Sharding
from recipes.spec.plan import Plan

PARTLY_SAVED = ("recompute_layers", "recompute_modules", "offload_layers")  # these stand in the way of full recompute


@rule
def recompute(plan: Plan) -> Findings:
    """A layer count needs recompute on, and a list of modules needs it selective."""
    memory = plan.memory
    if memory.recompute_layers and memory.recompute == "none":
        yield "--recompute-layers has no effect with --recompute none", use(recompute="full"), "recompute"
    if memory.recompute_modules and memory.recompute != "selective":
        yield f"--recompute-modules has no effect with --recompute {memory.recompute}", use(recompute="selective")
    if memory.recompute_layers == 0 and memory.recompute != "none":
        yield f"--recompute {memory.recompute} has no effect on 0 layers", drop("recompute_layers")
    if not memory.recompute_modules and memory.recompute == "selective":
        yield "--recompute selective has no modules to recompute", use(recompute_modules=("core_attn", "mlp"))


@rule
def layer_count(plan: Plan) -> Findings:
    """At least one tower has as many blocks on a pipeline stage as are to be recomputed or offloaded."""
    blocks: dict[str, float] = defaultdict(float)
    for group, count in on_stage(plan, 0):
        if group.blocks:
            blocks[group.tower] += count / (plan.parallelism.vp if group.stage == "spread" else 1)
    most = max(round(max(blocks.values())), 1)
    for name in ("recompute_layers", "offload_layers"):
        if (asked := getattr(plan.memory, name) or 0) > most:
            yield (
                f"{flag(name)} {asked} exceeds the {most} blocks of the deepest tower",
                use(**{name: most}),
                "pp",
                "vp",
            )


@rule
def offload(plan: Plan) -> Findings:
    """Activation offload excludes recompute and pipeline parallelism, as it does in Megatron."""
    if plan.memory.offload_layers and plan.memory.recompute != "none":
        yield f"--offload-layers cannot run with --recompute {plan.memory.recompute}", use(offload_layers=0)
    if plan.memory.offload_layers and plan.parallelism.pp > 1:
        yield f"--offload-layers cannot run with --pp {plan.parallelism.pp}", use(offload_layers=0), "pp"


@rule
def state_fits(plan: Plan) -> Findings:
    """Weights, gradients and optimizer state fit the GPU."""
    hardware = plan.hardware
    if not plan.memory.memory_check or hardware.gpu_memory_gb is None:
        return
    device = f"{hardware.gpu} has {size(hardware.gpu_memory_gb * GB)}"
    if not state_within(plan, share=1):
        state = state_bytes(plan, fullest_stage(plan))
        terms = " + ".join(f"{size(n)} ({name.replace('_', ' ')})" for name, n in vars(state).items() if n)
        yield (
            f"each GPU needs {terms} = {size(state.total)}, and {device}",
            _ways_to_fit(plan) | "--no-memory-check to try anyway",
            "memory_check",
            "gpu",
            "gpu_memory_gb",
            "num_gpus",
            "fsdp",
            *REPLICA_AXES,
        )


@warning
def little_room(plan: Plan) -> Findings:
    """The estimated peak, with activations, takes more than 90% of the GPU."""
    if state_within(plan, share=1) and not fits(plan):
        yield (
            f"the estimated peak is {size(peak(plan).total)}, and {plan.hardware.gpu} has "
            f"{plan.hardware.gpu_memory_gb:g} GB",
            _ways_to_fit(plan),
        )


def _ways_to_fit(plan: Plan) -> Fix:
    """The mildest change that fits these GPUs. Failing that, the fewest more that do; and LoRA for a fine-tuning."""
    with from_memory():
        if broken_rules(plan, state_fits):
            return advice("mend the other faults first")
        if here := _fitting(plan, {}):
            return any_of(here)
        doubled = (_fitting(plan, {"num_gpus": plan.hardware.num_gpus << times}) for times in range(1, 8))
        adapted = _fitting(plan, {"finetune": "lora"}) if plan.tuning.finetune == "full" else []
        ways = any_of(next(filter(None, doubled), []) + adapted)
    return ways or advice("megarecipes search, for a layout that fits")


def _fitting(plan: Plan, base: Change) -> list[Change]:
    """The first change that adds to `base`, fits, and breaks no rule; or none."""
    start = revised(plan, base) if base else plan
    if not state_within(replace(start, sharding=Sharding(fsdp=True)), USABLE):
        return []  # not even with all of it sharded
    for change in ({**base, **each} for each in _savings(start)):
        changed = revised(plan, change)
        is_here = changed.hardware.num_gpus == start.hardware.num_gpus
        if change and is_here and fits(changed) and not broken_rules(changed, state_fits):
            return [change]
    return []


def _savings(plan: Plan) -> Iterator[Change]:
    """Changes that save memory and leave the losses as they are: one at a time, then two, and so on."""
    layout = plan.parallelism
    smaller = [count for count in valid_micro_batches(plan) if count < plan.batch.micro_batch_size]
    settings = plan.settings
    sharded = {name: None for name in FSDP_NEEDS if plan.was_given(name) and not settings[name]} | {"fsdp": True}
    recomputed = {name: None for name in PARTLY_SAVED if plan.was_given(name)} | {"recompute": "full"}
    kinds: list[Sequence[Change]] = [
        [{"micro_batch_size": count} for count in dict.fromkeys(smaller[-1:] + smaller[:1])],
        [] if plan.sharding.fsdp or layout.pp * layout.ep > 1 else [sharded],
        [] if plan.sharding.distributed_optimizer else [{"distributed_optimizer": True}],
        list(_splits(plan)),
        [] if {**settings, **recomputed} == settings else [recomputed],
    ]
    for count in range(len(kinds) + 1):
        for chosen in combinations(kinds, count):
            yield from ({name: value for each in parts for name, value in each.items()} for parts in product(*chosen))


def _splits(plan: Plan) -> Iterator[Change]:
    """The parallel sizes of up to eight times the plan's that divide both the model and the devices."""
    layout, model = plan.parallelism, plan.architecture
    experts, _ = model.expert_dimensions() or (1, 0)
    wholes = {"cp": 0, "tp": gcd(*model.split_dimensions().values()), "pp": model.pipeline_layers, "ep": experts}
    for factor, (name, whole) in product((2, 4, 8), wholes.items()):
        replica = factor * (layout.expert_replica_size if name == "ep" else layout.replica_size)
        larger = factor * getattr(layout, name)
        if name not in model.ruled_out and whole % larger == 0 and plan.hardware.num_gpus % replica == 0:
            yield {name: larger}

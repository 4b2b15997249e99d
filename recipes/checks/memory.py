"""Rules for recompute, offload, and fitting the device."""

from collections import defaultdict
from typing import Any

from recipes.checks.registry import RULES, rule, warning
from recipes.estimate.devices import GB, size
from recipes.estimate.peak import fits, peak
from recipes.estimate.state import fullest_stage, on_stage, state_bytes, state_within
from recipes.resolving.defaults import revised
from recipes.spec.faults import Findings
from recipes.spec.options import as_typed, flag
from recipes.spec.parts import REPLICA_AXES
from recipes.spec.plan import Plan


@rule
def recompute(plan: Plan) -> Findings:
    """A layer count needs recompute on, and a list of modules needs it selective."""
    memory = plan.memory
    if memory.recompute_layers and memory.recompute == "none":
        yield "--recompute-layers has no effect with --recompute none", "--recompute full", "recompute"
    if memory.recompute_modules and memory.recompute != "selective":
        yield f"--recompute-modules has no effect with --recompute {memory.recompute}", "--recompute selective"
    if memory.recompute_layers == 0 and memory.recompute != "none":
        yield f"--recompute {memory.recompute} has no effect on 0 layers", "drop --recompute-layers"
    if not memory.recompute_modules and memory.recompute == "selective":
        yield "--recompute selective has no modules to recompute", "--recompute-modules core_attn,mlp"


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
                f"{flag(name)} {most}",
                "pp",
                "vp",
            )


@rule
def offload(plan: Plan) -> Findings:
    """Activation offload excludes recompute and pipeline parallelism, as it does in Megatron."""
    if plan.memory.offload_layers and plan.memory.recompute != "none":
        yield f"--offload-layers cannot run with --recompute {plan.memory.recompute}", "--offload-layers 0"
    if plan.memory.offload_layers and plan.parallelism.pp > 1:
        yield f"--offload-layers cannot run with --pp {plan.parallelism.pp}", "--offload-layers 0", "pp"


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
            f"{_cheapest_change(plan)}; or --no-memory-check to try anyway",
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
            _cheapest_change(plan),
        )


def _cheapest_change(plan: Plan) -> str:
    """The first change of flags that makes the plan fit. It tries these GPUs first, then twice as many, and so on."""
    smaller = [{"micro_batch_size": 1}] if plan.batch.micro_batch_size > 1 else []
    changes: list[dict[str, Any]] = [{}, *smaller, {"fsdp": True}, {"recompute": "full"}]
    changes += [{"fsdp": True, "recompute": "full"}, *({"tp": tp} for tp in (2, 4, 8) if tp > plan.parallelism.tp)]
    for doublings in range(8):
        more = {"num_gpus": plan.hardware.num_gpus << doublings} if doublings else {}
        for change in changes:
            if fits(changed := revised(plan, more | change)) and not _refused(changed):
                return " ".join(as_typed(name, value) for name, value in (more | change).items())
    return "megarecipes search, for a layout that fits"


def _refused(plan: Plan) -> bool:
    others = (each for each in RULES if each.refuses and not each.reads_files and each.check is not state_fits)
    return any(each.apply(plan) for each in others)

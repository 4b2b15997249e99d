"""Rules for recompute, offload, and fitting the device."""

from collections import defaultdict

from recipes.checks.fitting import ways_to_fit
from recipes.checks.registry import broken_rules, rule, warning
from recipes.estimate.devices import size
from recipes.estimate.peak import fits, peak
from recipes.estimate.state import on_stage
from recipes.spec.faults import Findings
from recipes.spec.fixes import advice, drop, use
from recipes.spec.options import flag
from recipes.spec.parts import REPLICA_AXES
from recipes.spec.plan import Plan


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
    """The estimated peak fits the GPU, once the options that were left unset have been chosen to make it fit."""
    if not plan.memory.memory_check or any(plan.architecture.flaws()) or fits(plan, share=1):
        return
    held, hardware = peak(plan), plan.hardware
    terms = " + ".join(f"{size(n)} ({name.replace('_', ' ')})" for name, n in vars(held).items() if n)
    ways = advice("mend the other faults first") if broken_rules(plan, "state-fits") else ways_to_fit(plan)
    yield (
        f"each GPU needs {terms} = {size(held.total)}, and {hardware.gpu} has {hardware.gpu_memory_gb:g} GB; "
        "no other choice of the unset options fits either",
        (ways or advice("a smaller --model")) | "--no-memory-check to try anyway",
        "memory_check",
        "gpu",
        "gpu_memory_gb",
        "num_gpus",
        "fsdp",
        *REPLICA_AXES,
    )


@warning
def little_room(plan: Plan) -> Findings:
    """The estimated peak takes more than 90% of the GPU."""
    if not fits(plan) and (fits(plan, share=1) or not plan.memory.memory_check):
        hardware = plan.hardware
        yield (
            f"the estimated peak is {size(peak(plan).total)}, and {hardware.gpu} has {hardware.gpu_memory_gb:g} GB",
            ways_to_fit(plan) or advice("none that fits better was found; --trace shows the allocator's own peak"),
        )

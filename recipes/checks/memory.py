"""Rules that depend on the memory estimate."""

from recipes.checks.fitting import ways_to_fit
from recipes.estimate.peak import fits, peak
from recipes.estimate.state import pooled_blocks, pooled_fraction
from recipes.spec.devices import size
from recipes.spec.faults import Findings
from recipes.spec.features.parallelism import REPLICA_AXES
from recipes.spec.fixes import advice, use
from recipes.spec.plan import Plan
from recipes.spec.rules import broken_rules, rule, warning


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


@warning
def pooled_share(plan: Plan) -> Findings:
    """Megatron's own pool takes only the most numerous kind of block, which may hold less than half of the weights."""
    if plan.sharding.fsdp_double_buffer:
        pooled = pooled_blocks(plan)
        if (share := pooled_fraction(plan)) < 0.5:
            yield (
                f"Megatron pools only the {pooled[0].blocks} {pooled[0].name}, {share:.0%} of the blocks' weights",
                use(double_buffer_pool="all"),
            )

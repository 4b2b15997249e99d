"""FSDP, double buffering and NCCL user buffers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from recipes.spec.faults import Findings, Fix
from recipes.spec.fixes import drop, one_of, use
from recipes.spec.options import flag, option
from recipes.spec.rules import divisors, rule, warning

if TYPE_CHECKING:
    from recipes.spec.plan import Plan
    from recipes.spec.settings import Settings

IMPLY_FSDP = ("fsdp_shard_size", "fsdp_double_buffer")


@dataclass(frozen=True)
class Sharding:
    affects = "method"

    fsdp: bool = option(
        False, "shard weights, gradients and optimizer state with Megatron-FSDP", aliases=("-fsdp", "--use_mcore_fsdp")
    )
    fsdp_double_buffer: bool = option(
        False,
        "gather FSDP's weights in two persistent buffers, and reduce its gradients in a third; turns FSDP on",
        aliases=("-fsdp_db", "--use_fsdp_double_buffer"),
    )
    double_buffer_pool: str = option(
        "all", "double-buffer all blocks, or only the most numerous kind as Megatron does", choices=("all", "megatron")
    )
    nccl_ub: bool = option(
        False,
        "register communication buffers with NCCL; under FSDP, turns double buffering on",
        aliases=("-ubr", "--use_user_buffer_registration"),
    )
    nccl_symmetric: bool = option(
        False, "register those buffers as symmetric windows, for NCCL's kernels that take fewer SMs; turns --nccl-ub on"
    )
    distributed_optimizer: bool = option(True, "shard the optimizer state across data parallel ranks")
    fsdp_shard_size: int | None = option(
        None, "shard within each N data parallel ranks, and replicate across them; turns FSDP on", least=2
    )


def shard_size(plan: "Plan") -> int:
    """The ranks among which FSDP, or else the distributed optimizer, shares out the dense weights' state."""
    copies = plan.data_parallel_size * plan.parallelism.cp
    return min(plan.sharding.fsdp_shard_size or copies, copies)


def without_fsdp(plan: "Plan") -> Fix:
    """Drops the flag that turned FSDP on."""
    return drop(next((name for name in IMPLY_FSDP if plan.implied_by("fsdp") == flag(name)), "fsdp"))


def without_user_buffers(plan: "Plan") -> Fix:
    """Drops the flag that turned them on."""
    return drop("nccl_symmetric" if plan.sharding.nccl_symmetric else "nccl_ub")


def imply_sharding(settings: "Settings") -> None:
    for name in filter(settings.get, IMPLY_FSDP):
        settings.imply("fsdp", True, flag(name))
    if settings["nccl_symmetric"]:
        settings.imply("nccl_ub", True, "--nccl-symmetric")
    if settings["fsdp"] and settings["nccl_ub"]:
        settings.imply("fsdp_double_buffer", True, "--nccl-ub under FSDP")
    if settings["fsdp"]:
        settings.imply("overlap_param_gather", True, "FSDP")
    elif not settings["distributed_optimizer"]:
        settings.imply("overlap_param_gather", False, "--no-distributed-optimizer")
    elif not settings["overlap_grad_reduce"]:
        settings.imply("overlap_param_gather", False, "--no-overlap-grad-reduce")


@rule
def double_buffer(plan: "Plan") -> Findings:
    """Double buffering needs FSDP. Without it, Megatron accepts the setting and does nothing."""
    if plan.sharding.fsdp_double_buffer and not plan.sharding.fsdp:
        yield "--fsdp-double-buffer needs FSDP, which --no-fsdp turns off", drop("fsdp", False)
    if plan.was_given("double_buffer_pool") and not plan.sharding.fsdp_double_buffer:
        yield (
            "--double-buffer-pool has no effect without double buffering",
            use(fsdp_double_buffer=True),
            "fsdp_double_buffer",
        )


@rule
def user_buffers(plan: "Plan") -> Findings:
    """Under FSDP, user buffers need double buffering. Megatron would turn it on regardless."""
    sharding = plan.sharding
    if sharding.nccl_ub and sharding.fsdp and not sharding.fsdp_double_buffer:
        yield (
            "--nccl-ub under FSDP registers the double buffers, which --no-fsdp-double-buffer turns off",
            drop("fsdp_double_buffer", False),
        )


@rule
def symmetric_buffers(plan: "Plan") -> Findings:
    """Symmetric registration needs user buffers that serve one group of ranks. With several, it is known to hang."""
    sharding = plan.sharding
    if sharding.nccl_symmetric and not sharding.nccl_ub:
        yield "--nccl-symmetric needs user buffers, which --no-nccl-ub turns off", drop("nccl_ub", False)
    elif sharding.nccl_symmetric and (sharding.fsdp_shard_size or (sharding.fsdp and plan.parallelism.ep > 1)):
        cause = "--fsdp-shard-size" if sharding.fsdp_shard_size else "FSDP with EP"
        message = f"--nccl-symmetric cannot run with {cause}, which registers each buffer with several groups"
        yield message, drop("nccl_symmetric")


@rule
def fsdp_optimizer(plan: "Plan") -> Findings:
    """FSDP shards the optimizer state through the distributed optimizer."""
    if plan.sharding.fsdp and not plan.sharding.distributed_optimizer:
        yield "FSDP needs the distributed optimizer, which is turned off", drop("distributed_optimizer", False)


@rule
def fsdp_layout(plan: "Plan") -> Findings:
    """FSDP runs with TP, CP and EP. Without EP, it shards experts as it does dense layers."""
    layout = plan.parallelism
    if not plan.sharding.fsdp:
        return
    if layout.pp > 1:
        message = f"FSDP cannot run with --pp {layout.pp}: Megatron's FSDP mesh has no pipeline axis"
        yield message, use(pp=1) | without_fsdp(plan)
    if plan.architecture.expert_dimensions() and layout.etp != layout.tp and layout.ep == 1:
        yield f"FSDP shards experts on the --tp {layout.tp} mesh, not on --etp {layout.etp}", use(etp=layout.tp), "tp"


@rule
def hybrid_sharding(plan: "Plan") -> Findings:
    """--fsdp-shard-size needs FSDP, divides the ranks that hold copies of a weight, and does not run with EP."""
    size, copies = plan.sharding.fsdp_shard_size, plan.data_parallel_size * plan.parallelism.cp
    if size and not plan.sharding.fsdp:
        yield "--fsdp-shard-size needs FSDP, which --no-fsdp turns off", drop("fsdp", False)
    elif size and copies % size:
        sizes = divisors(copies)[1:]
        message = f"--fsdp-shard-size {size} does not divide the {copies} data and context parallel ranks"
        yield message, one_of("fsdp_shard_size", sizes) if sizes else drop("fsdp_shard_size"), "num_gpus"
    elif size and plan.parallelism.ep > 1:
        yield f"--fsdp-shard-size cannot run with --ep {plan.parallelism.ep}", drop("fsdp_shard_size") | use(ep=1)


@warning
def one_replica(plan: "Plan") -> Findings:
    """FSDP on a single copy of the model runs, but has nothing to shard."""
    layout = plan.parallelism
    if plan.sharding.fsdp and plan.data_parallel_size * layout.cp == 1:
        pool = ", and the double buffers stay empty" if plan.sharding.fsdp_double_buffer else ""
        yield f"FSDP has one replica, so nothing is sharded{pool}", use(num_gpus=2 * layout.replica_size)

"""FSDP, double buffering and NCCL user buffers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from recipes.spec.faults import Findings
from recipes.spec.fixes import drop, use
from recipes.spec.options import option
from recipes.spec.rules import rule, warning

if TYPE_CHECKING:
    from recipes.spec.plan import Plan
    from recipes.spec.settings import Settings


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
    distributed_optimizer: bool = option(True, "shard the optimizer state across data parallel ranks")


def imply_sharding(settings: "Settings") -> None:
    if settings["fsdp_double_buffer"]:
        settings.imply("fsdp", True, "--fsdp-double-buffer")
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
def fsdp_optimizer(plan: "Plan") -> Findings:
    """FSDP shards the optimizer state through the distributed optimizer."""
    if plan.sharding.fsdp and not plan.sharding.distributed_optimizer:
        yield "FSDP needs the distributed optimizer, which is turned off", drop("distributed_optimizer", False)


@rule
def fsdp_layout(plan: "Plan") -> Findings:
    """In megatron-core 0.15, FSDP runs with TP and CP only, and shards experts as it does dense layers."""
    layout = plan.parallelism
    if not plan.sharding.fsdp:
        return
    off = drop("fsdp_double_buffer" if plan.implied_by("fsdp") else "fsdp")
    if layout.pp > 1:
        yield f"FSDP cannot run with --pp {layout.pp}: Megatron's FSDP mesh has no pipeline axis", use(pp=1) | off
    if layout.ep > 1:
        yield (
            f"FSDP cannot run with --ep {layout.ep}: megatron-core 0.15 has no FSDP group for experts",
            use(ep=1) | off,
        )
    if plan.architecture.expert_dimensions() and layout.etp != layout.tp:
        yield f"FSDP shards experts on the --tp {layout.tp} mesh, not on --etp {layout.etp}", use(etp=layout.tp), "tp"


@warning
def one_replica(plan: "Plan") -> Findings:
    """FSDP on a single copy of the model runs, but has nothing to shard."""
    layout = plan.parallelism
    if plan.sharding.fsdp and plan.data_parallel_size * layout.cp == 1:
        pool = ", and the double buffers stay empty" if plan.sharding.fsdp_double_buffer else ""
        yield f"FSDP has one replica, so nothing is sharded{pool}", use(num_gpus=2 * layout.replica_size)

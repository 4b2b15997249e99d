"""Overlapping collectives with compute, SHARP, the communicator file, and the longest wait."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from recipes.spec.faults import Findings, RecipeError, did_you_mean, either
from recipes.spec.fixes import drop, use
from recipes.spec.options import TE, as_typed, option
from recipes.spec.rules import rule, rule_for
from recipes.spec.yaml import read_yaml

if TYPE_CHECKING:
    from recipes.spec.plan import Plan


@dataclass(frozen=True)
class Communication:
    affects = "method"

    overlap_grad_reduce: bool = option(True, "reduce gradients during the backward pass")
    overlap_param_gather: bool = option(
        False, "gather updated weights during the forward pass; on under FSDP, and in most full presets"
    )
    tp_comm_overlap: bool = option(
        False, "overlap tensor parallel collectives with their matrix products", needs=TE, offered=True
    )
    sharp: bool = option(
        False, "reduce data parallel gradients in InfiniBand switches", needs="gpu", aliases=("-sharp", "--use_sharp")
    )
    nccl_communicator_config: str | None = option(
        None,
        "YAML file of NCCL settings for each of Megatron's process groups",
        path=True,
        needs="gpu",
        aliases=("--nccl_communicator_config_path",),
    )
    hang_minutes: float = option(
        30.0,
        "end the job once a rank has waited this long for a collective or for data",
        least=0.1,
        most=600,
        affects="nothing",
    )


# What megatron-core 0.15 looks up in a communicator file. It ignores anything else.
GROUPS = (
    *("dp", "dp_cp", "intra_dp_cp", "cp", "hcp", "mp", "tp", "pp", "embd", "pos_embd", "tp_dp_cp", "tp_dp", "tp_cp"),
    *("ep", "ep_tp", "tp_ep_mp", "tp_ep_pp", "ep_dp", "intra_ep_dp", "inter_ep_dp", "intra_dist_opt_instance"),
)
GROUP_SETTINGS = ("cga_cluster_size", "max_ctas", "min_ctas", "net_name", "is_high_priority_stream")


@rule
def overlap(plan: "Plan") -> Findings:
    """FSDP always overlaps its collectives. Without it, an overlapped gather needs the distributed optimizer."""
    communication, sharding = plan.communication, plan.sharding
    for name in ("overlap_grad_reduce", "overlap_param_gather"):
        if sharding.fsdp and not getattr(communication, name):
            yield f"FSDP would ignore {as_typed(name, False)}", drop(name, False)
    if communication.overlap_param_gather and not sharding.fsdp and not sharding.distributed_optimizer:
        yield (
            "--overlap-param-gather has nothing to gather without the distributed optimizer",
            use(distributed_optimizer=True),
            "fsdp",
        )


@rule
def tp_overlap(plan: "Plan") -> Findings:
    """TP overlap hides the collectives of sequence parallelism. Its buffers do not take fp32."""
    if plan.communication.tp_comm_overlap and not plan.parallelism.sequence_parallel:
        yield "--tp-comm-overlap needs --tp above 1, with sequence parallelism", drop("tp_comm_overlap"), "tp"
    elif plan.communication.tp_comm_overlap and plan.training.precision == "fp32":
        yield "--tp-comm-overlap cannot run with --precision fp32", use(precision="bf16"), "precision"


@rule
def sharp(plan: "Plan") -> Findings:
    """SHARP reduces in the switches between nodes, for the data parallel group alone."""
    if not plan.communication.sharp or plan.hardware.is_cpu:
        return
    if plan.hardware.nodes == 1 or plan.data_parallel_size == 1:
        yield (
            "--sharp has no effect unless data parallel ranks are on several nodes",
            drop("sharp"),
            "num_gpus",
            "gpus_per_node",
        )


@rule_for(object, reads_files=True)
def communicator_file(plan: "Plan") -> Findings:
    """The communicator file names Megatron's process groups, each with settings that Megatron reads."""
    if not (path := plan.communication.nccl_communicator_config):
        return
    try:
        groups = read_yaml(Path(path))
    except RecipeError as error:
        yield from ((fault.message, fault.fix) for fault in error.faults)
        return
    for group, settings in groups.items():
        if group not in GROUPS:
            yield f"{path} names no group of Megatron's: {group}", did_you_mean(group, GROUPS, f"use {either(GROUPS)}")
        elif not isinstance(settings, dict) or not set(settings) <= set(GROUP_SETTINGS):
            yield f"{path} has a setting for {group} that Megatron ignores", f"give it {either(GROUP_SETTINGS)}"

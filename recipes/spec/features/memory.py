"""Ways to save memory that leave the losses as they are."""

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from recipes.spec.faults import Findings
from recipes.spec.features.fsdp import without_fsdp
from recipes.spec.features.kernels import fp8_library
from recipes.spec.fixes import drop, one_of, use
from recipes.spec.options import flag, option
from recipes.spec.rules import rule

if TYPE_CHECKING:
    from recipes.spec.plan import Plan
    from recipes.spec.settings import Settings


PARTIAL = ("cheap", "all-but-attention")  # the kinds of recompute that keep some of a block's results


@dataclass(frozen=True)
class Memory:
    affects = "method"

    recompute: str = option(
        "none",
        "what backward makes again in place of keeping it: cheap operations, all but attention, whole blocks, or "
        "selected modules",
        choices=("none", *PARTIAL, "full", "selective"),
    )
    recompute_layers: int | None = option(
        None,
        "recompute only the first N blocks of each tower and pipeline stage; turns recompute on",
        aliases=("-rl", "--recompute_layers"),
        least=0,
    )
    recompute_modules: tuple[str, ...] = option(
        (),
        "what selective recompute covers, both when unset; turns it on",
        choices=("core_attn", "mlp"),
        aliases=("-rm", "--recompute_modules"),
    )
    offload_layers: int = option(
        0,
        "keep the activations of each tower's first N blocks in host memory",
        least=0,
        aliases=("-ol", "--activation_offload_layers"),
    )
    swap_blocks: int = option(
        0,
        "keep the frozen weights of N blocks of each tower in host memory, under LoRA",
        least=0,
        aliases=("--blocks_to_swap",),
    )
    offload_optimizer: bool = option(False, "keep the master weights and the optimizer's state in host memory")
    memory_check: bool = option(True, "choose unset options to fit the GPU, and refuse a plan whose peak exceeds it")


def imply_recompute(settings: "Settings") -> None:
    if settings["recompute_modules"]:
        settings.imply("recompute", "selective", "--recompute-modules")
    elif "recompute_layers" in settings.given:
        settings.imply("recompute", "full" if settings["recompute_layers"] else "none", "--recompute-layers")
    elif fp8_library(settings["precision"], settings["kernels"], settings.architecture) == "te":
        settings.imply("recompute", "none", "FP8")
    if settings["recompute"] == "selective":
        settings.imply("recompute_modules", ("core_attn", "mlp"), "--recompute selective")


@rule
def recompute(plan: "Plan") -> Findings:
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


def partial_kinds(plan: "Plan") -> list[str]:
    """Those of `PARTIAL` that the plan can take."""
    return [kind for kind in PARTIAL if not _obstacle(plan, kind)]


def _obstacle(plan: "Plan", kind: str) -> str | None:
    layout = plan.parallelism
    if not plan.kernels.compile:
        return "needs compiled blocks"
    if plan.architecture.expert_dimensions() and layout.ep * layout.etp > 1:
        return "needs blocks that are compiled whole, and EP and ETP compile them in parts"
    if kind == "cheap" and layout.tp > 1:
        return "saves nothing under TP, where torch keeps both ends of each collective"
    return None


@rule
def partial_recompute(plan: "Plan") -> Findings:
    """--recompute cheap and all-but-attention need compiling, and exclude EP and ETP. The first also excludes TP."""
    kind = plan.memory.recompute
    if kind in PARTIAL and plan.was_given("recompute") and (obstacle := _obstacle(plan, kind)):
        fix = one_of("recompute", [*partial_kinds(plan), "full"])
        yield f"--recompute {kind} {obstacle}", fix if plan.kernels.compile else fix | use(compile=True)


def deepest_tower(plan: "Plan") -> int:
    """The most blocks that one tower has in a chunk of the pipeline."""
    blocks: dict[str, float] = defaultdict(float)
    for group in plan.architecture.groups:
        blocks[group.tower] += group.blocks / (
            plan.parallelism.pp * plan.parallelism.vp if group.stage == "spread" else 1
        )
    return max(round(max(blocks.values())), 1)


@rule
def layer_count(plan: "Plan") -> Findings:
    """At least one tower has as many blocks on a pipeline stage as are to be recomputed, offloaded or swapped."""
    most = deepest_tower(plan)
    for name in ("recompute_layers", "offload_layers", "swap_blocks"):
        if (asked := getattr(plan.memory, name) or 0) > most:
            yield (
                f"{flag(name)} {asked} exceeds the {most} blocks of the deepest tower",
                use(**{name: most}),
                "pp",
                "vp",
            )


@rule
def offload(plan: "Plan") -> Findings:
    """Offloaded activations and swapped blocks are copied one block ahead, in an order that a pipeline would mix up."""
    for name in filter(plan.settings.get, ("offload_layers", "swap_blocks")):
        if plan.parallelism.pp > 1:
            yield f"{flag(name)} cannot run with --pp {plan.parallelism.pp}", use(**{name: 0}), "pp"


@rule
def swap_blocks(plan: "Plan") -> Findings:
    """Swapped weights are frozen, so they need LoRA. Under FSDP it is their shards that are swapped."""
    if plan.memory.swap_blocks and plan.tuning.finetune != "lora":
        yield "--swap-blocks needs LoRA, since it swaps frozen weights", use(finetune="lora") | drop("swap_blocks")
    elif plan.memory.swap_blocks and plan.sharding.fsdp and plan.data_parallel_size * plan.parallelism.cp == 1:
        yield (
            "FSDP has no shards to swap on one replica",
            without_fsdp(plan),
        )


@rule
def offload_optimizer(plan: "Plan") -> Findings:
    """Under FSDP with TP, Megatron sums some gradients through master weights on the GPU."""
    if plan.memory.offload_optimizer and plan.sharding.fsdp and plan.parallelism.tp > 1:
        yield f"--offload-optimizer cannot run with FSDP and --tp {plan.parallelism.tp}", use(tp=1), "tp", "fsdp"

"""Tensor, pipeline, context and expert parallelism."""

from dataclasses import dataclass
from math import gcd, prod
from typing import TYPE_CHECKING

from recipes.spec.devices import BUILT_IN, PRESET_GPU, devices
from recipes.spec.faults import Findings
from recipes.spec.features.fsdp import without_user_buffers
from recipes.spec.fixes import one_of, use
from recipes.spec.options import as_typed, flag, option
from recipes.spec.rules import divisors, rule, warning

if TYPE_CHECKING:
    from recipes.spec.plan import Plan
    from recipes.spec.settings import Settings

REPLICA_AXES = ("tp", "pp", "cp")


@dataclass(frozen=True)
class Parallelism:
    affects = "method"

    tp: int = option(1, "tensor parallel size", most=1024, aliases=("-tp", "--tensor_parallel_size"))
    pp: int = option(1, "pipeline parallel size", most=1024, aliases=("-pp", "--pipeline_parallel_size"))
    vp: int = option(
        1,
        "virtual pipeline stages on each pipeline rank",
        most=1024,
        aliases=("-vp", "--virtual_pipeline_parallel_size"),
    )
    cp: int = option(1, "context parallel size", most=1024, aliases=("-cp", "--context_parallel_size"))
    ep: int = option(1, "expert parallel size", most=1024, aliases=("-ep", "--expert_parallel_size"))
    etp: int = option(
        1,
        "tensor parallel size within experts; follows --tp when unset",
        most=1024,
        aliases=("-et", "--expert_tensor_parallel_size"),
    )
    sequence_parallel: bool = option(False, "split the sequence across tensor parallel ranks; follows --tp when unset")

    @property
    def replica_size(self) -> int:
        """Devices that together hold one copy of the model."""
        return self.tp * self.pp * self.cp

    @property
    def expert_replica_size(self) -> int:
        """Devices that together hold one copy of the experts."""
        return self.etp * self.ep * self.pp


def imply_divisors(settings: "Settings") -> None:
    """Shrink the preset's parallel sizes until they divide dimensions that are not the preset's."""
    experts, expert_size = settings.architecture.expert_dimensions() or (1, 0)
    layers, reason = settings.architecture.pipeline_layers, "the architecture"
    settings.imply("tp", gcd(settings["tp"], expert_size, *settings.architecture.split_dimensions().values()), reason)
    settings.imply("pp", 1 if "pp" in settings.architecture.ruled_out else gcd(settings["pp"], layers), reason)
    settings.imply("vp", gcd(settings["vp"], layers // settings["pp"]), reason)
    settings.imply("ep", gcd(settings["ep"], experts), reason)


def imply_layout(settings: "Settings") -> None:
    """Shrink the preset's parallel sizes until they suit what was given."""
    for name in ("pp", "cp") if settings.get("objective") == "dpo" else ():
        settings.imply(name, 1, "DPO")
    if settings["fsdp"]:
        settings.imply("pp", 1, "FSDP")
    if settings["fsdp_shard_size"]:
        settings.imply("ep", 1, "--fsdp-shard-size")
    for name, axis in (("offload_layers", "pp"), ("swap_blocks", "pp"), ("quantize", "tp")):
        if settings[name]:
            settings.imply(axis, 1, flag(name))
    # Presets are laid out for one GPU's memory. Each doubling of it halves one axis of a replica.
    memory = settings["gpu_memory_gb"] or getattr(devices().get(settings["gpu"]), "memory_gb", 0)
    for _ in range(int(memory // BUILT_IN[PRESET_GPU].memory_gb).bit_length() - 1):
        for name in ("cp", "pp", "tp"):
            if name not in settings.given and settings[name] % 2 == 0:
                settings.imply(name, settings[name] // 2, f"the memory of {settings['gpu']}")
                break
    if "num_gpus" in settings.given:
        left = max(settings["num_gpus"] // prod(settings.given.get(name, 1) for name in REPLICA_AXES), 1)
        for name in REPLICA_AXES:
            if name not in settings.given:
                settings.imply(name, gcd(settings[name], left), "--num-gpus")
                left //= settings[name]
    if settings["pp"] != settings.defaults["pp"]:
        settings.imply("vp", 1, as_typed("pp", settings["pp"]))
    if settings.architecture.expert_dimensions():
        settings.imply("etp", settings["tp"], flag("tp"))
        if "num_gpus" in settings.given:
            left = max(settings["num_gpus"] // (settings["etp"] * settings["pp"]), 1)
            settings.imply("ep", gcd(settings["ep"], left), "--num-gpus")
    if settings["tp"] > 1 and "sequence_parallel" not in settings.architecture.ruled_out:
        settings.imply("sequence_parallel", True, flag("tp"))


@rule
def unsupported_layout(plan: "Plan") -> Findings:
    """The model can run with each kind of parallelism that is asked for."""
    reasons = dict(plan.architecture.ruled_out)
    if not plan.architecture.expert_dimensions():
        reasons |= dict.fromkeys(("ep", "etp"), "it has no experts")
    for name, reason in reasons.items():
        value = getattr(plan.parallelism, name)
        off = False if isinstance(value, bool) else 1
        if value != off:
            yield f"{plan.model} cannot run with {as_typed(name, value)}: {reason}", use(**{name: off})


@rule
def tensor_parallel(plan: "Plan") -> Findings:
    """TP divides the attention heads, the key-value groups and the split layers of every tower."""
    tp, sizes = plan.parallelism.tp, plan.architecture.split_dimensions()
    if uneven := [f"{size} {name}" for name, size in sizes.items() if size % tp]:
        yield f"--tp {tp} does not divide {', '.join(uneven)}", one_of("tp", divisors(gcd(*sizes.values())))


@rule
def sequence_parallel(plan: "Plan") -> Findings:
    """Sequence parallelism needs TP. Experts under TP need sequence parallelism."""
    layout = plan.parallelism
    if layout.sequence_parallel and layout.tp == 1 and "sequence_parallel" not in plan.architecture.ruled_out:
        yield (
            "--sequence-parallel splits across tensor parallel ranks, and --tp is 1",
            use(sequence_parallel=False),
            "tp",
        )
    if not layout.sequence_parallel and layout.tp > 1 and plan.architecture.expert_dimensions():
        yield f"experts under --tp {layout.tp} need sequence parallelism", use(sequence_parallel=True), "tp"


@rule
def pipeline(plan: "Plan") -> Findings:
    """PP x VP divides the layers, and VP needs PP."""
    layout, layers = plan.parallelism, plan.architecture.pipeline_layers
    if layout.vp > 1 and layout.pp == 1:
        yield f"--vp {layout.vp} interleaves pipeline stages, and --pp is 1", use(vp=1), "pp"
    elif layers % layout.pp:
        yield f"--pp {layout.pp} does not divide {layers} layers", one_of("pp", divisors(layers))
    elif layers % (layout.pp * layout.vp):
        yield (
            f"{layout.pp} (--pp) x {layout.vp} (--vp) = {layout.pp * layout.vp} does not divide {layers} layers",
            one_of("vp", divisors(layers // layout.pp)),
            "pp",
            "vp",
        )


@rule
def experts(plan: "Plan") -> Findings:
    """EP divides the number of experts, and ETP their hidden size."""
    if dimensions := plan.architecture.expert_dimensions():
        count, hidden = dimensions
        layout = plan.parallelism
        if count % layout.ep:
            yield f"--ep {layout.ep} does not divide {count} experts", one_of("ep", divisors(count))
        if hidden % layout.etp:
            yield (
                f"--etp {layout.etp} does not divide the experts' {hidden} hidden units",
                one_of("etp", divisors(hidden)),
            )


@warning
def tensor_parallel_across_nodes(plan: "Plan") -> Findings:
    """Tensor parallel ranks talk in every layer, so they should share a node."""
    tp, per_node = plan.parallelism.tp, plan.hardware.gpus_per_node
    if plan.hardware.nodes > 1 and per_node % tp:
        yield f"--tp {tp} spans nodes of {per_node} GPUs", use(tp=gcd(tp, per_node)) | "none, if NVLink joins the nodes"


@warning
def no_nvlink(plan: "Plan") -> Findings:
    """TP and EP exchange activations in every layer, and user buffers are for switches. PCIe serves neither well."""
    gpu = plan.hardware.gpu
    if not (joined := getattr(devices().get(gpu), "nvlink_gpus", None)):
        return
    lack = f"{gpu} has no NVLink" if joined == 1 else f"NVLink joins at most {joined} of {gpu}"
    for name in ("tp", "ep"):
        if (size := getattr(plan.parallelism, name)) > joined:
            yield f"{as_typed(name, size)} waits for PCIe in every layer: {lack}", use(**{name: gcd(size, joined)})
    if plan.sharding.nccl_ub and not plan.communication.sharp:
        yield f"--nccl-ub has no NVLink switch to reduce in: {lack}", without_user_buffers(plan)

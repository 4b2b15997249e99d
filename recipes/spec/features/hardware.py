"""The type and number of devices."""

from dataclasses import dataclass
from math import lcm
from typing import TYPE_CHECKING

from recipes.spec import devices as table
from recipes.spec.accelerators import KINDS, NVIDIA, NVIDIA_ONLY
from recipes.spec.faults import Findings, Fix, did_you_mean, either, shown
from recipes.spec.features.parallelism import REPLICA_AXES
from recipes.spec.fixes import drop, one_of, use
from recipes.spec.options import TE, as_typed, option
from recipes.spec.rules import divisors, multiples_beside, round_up, rule, warning

if TYPE_CHECKING:
    from recipes.spec.plan import Plan
    from recipes.spec.settings import Settings

MOST_DEVICES = 131_072
CPU = "cpu"


@dataclass(frozen=True)
class Hardware:
    affects = "method"

    gpu: str = option(
        table.PRESET_GPU,
        "GPU type, or cpu for CPU ranks; detected for a local run",
        full_size=True,
        aliases=("-g",),
        normalize=table.gpu_name,
    )
    num_gpus: int = option(
        8, "number of devices, one rank on each", most=MOST_DEVICES, full_size=True, aliases=("-ng", "--num_gpus")
    )
    gpus_per_node: int = option(
        8, "devices on each node", most=MOST_DEVICES, full_size=True, aliases=("-gn", "--gpus_per_node")
    )
    gpu_memory_gb: float | None = option(
        None, "memory of one GPU in GB; needed for a type that is not in the table", most=100_000, full_size=True
    )

    @property
    def is_cpu(self) -> bool:
        return self.gpu == CPU

    @property
    def nodes(self) -> int:
        return -(-self.num_gpus // self.gpus_per_node)

    def __str__(self) -> str:
        if self.is_cpu:
            return f"{self.num_gpus} CPU rank{'s' if self.num_gpus > 1 else ''}"
        return f"{self.num_gpus} x {self.gpu}"


def imply_hardware(settings: "Settings") -> None:
    needed = lcm(settings["tp"] * settings["cp"], settings["etp"] * settings["ep"]) * settings["pp"]
    if size := settings["fsdp_shard_size"]:
        needed = lcm(needed, settings["tp"] * size * 2)  # two sets of shards
    elif settings["fsdp"] and settings["cp"] == 1:
        needed *= 2  # FSDP needs two replicas to shard between
    count, known = round_up(settings["num_gpus"], needed), table.devices().get(settings["gpu"])
    per_node = known.per_node if known else 8
    if "gpus_per_node" in settings.given:
        count = round_up(count, lcm(needed, settings["gpus_per_node"]))
    elif settings["gpu"] != CPU and count > per_node:
        # A preset of one node stays on a part of one, if the layout can. Any other takes whole nodes.
        stays = max(settings["num_gpus"], needed) <= per_node
        count = per_node // needed * needed if stays else round_up(count, lcm(needed, per_node))
    settings.imply("num_gpus", count, "the layout")
    if "gpus_per_node" not in settings.given:
        count = settings["num_gpus"]
        settings["gpus_per_node"] = count if settings["gpu"] == CPU else min(count, per_node)
    if known and "gpu_memory_gb" not in settings.given:
        settings["gpu_memory_gb"] = float(known.memory_gb)


@rule
def gpu(plan: "Plan") -> Findings:
    """The GPU is in the table, or its memory is given. CPU ranks have no GPU memory."""
    hardware = plan.hardware
    if hardware.is_cpu and hardware.gpu_memory_gb:
        yield "--gpu-memory-gb has no effect on CPU ranks", drop("gpu_memory_gb"), "gpu"
    if not hardware.is_cpu and hardware.gpu_memory_gb is None:
        names = [*table.devices(), CPU]
        close = table.device_in(hardware.gpu) or table.device_in(f"rtx {hardware.gpu}") or hardware.gpu
        fix = did_you_mean(close, names, f"--gpu {either(names)}", "gpu")
        yield (
            f"the memory of --gpu {shown(hardware.gpu)} is not known",
            Fix(f"{fix} (or give --gpu-memory-gb)", getattr(fix, "changes", ()), is_guess=True),
            "gpu_memory_gb",
        )


@warning
def other_vendor(plan: "Plan") -> Findings:
    """Plans for Gaudi can be estimated, and their launch is refused. AMD's GPUs need a ROCm build of torch."""
    gpu = plan.hardware.gpu
    vendor = table.vendor_of(gpu)
    if reason := KINDS[vendor].cannot_run:
        yield f"the training stack cannot run on {gpu}: {reason}", use(gpu="h100")
    elif vendor != NVIDIA:
        yield (
            f"the pinned torch is built for CUDA, and no run on {gpu} has been tried",
            f"install a {KINDS[vendor].platform} build of torch where the workers run",
        )


@rule
def nvidia_only(plan: "Plan") -> Findings:
    """User buffers, SHARP, nsys, FP8 and all that needs Transformer Engine are refused on other makers' devices."""
    if table.vendor_of(plan.hardware.gpu) != NVIDIA:
        fp8 = {"precision": "fp8"} if plan.fp8_library else {}
        for name, value in (plan.changed(lambda option: option.name in NVIDIA_ONLY) | fp8 | plan.needing(TE)).items():
            message = f"{as_typed(name, value)} needs NVIDIA's libraries, and this plan is for {plan.hardware.gpu}"
            off = use(**{name: False}) if value is True else drop(name)
            yield message, use(precision="bf16") if name == "precision" else off


@rule
def needs_gpus(plan: "Plan") -> Findings:
    """Options that only GPUs can carry out are refused on CPU ranks. A rehearsal lists them as not exercised."""
    if plan.hardware.is_cpu:
        for name, value in plan.needing("gpu", TE).items():
            yield (
                f"{as_typed(name, value)} needs GPUs, and this plan has CPU ranks",
                drop(name) | use(rehearse=True),
                "gpu",
            )


@rule
def nodes(plan: "Plan") -> Findings:
    """The devices fill whole nodes."""
    count, per_node = plan.hardware.num_gpus, plan.hardware.gpus_per_node
    if count % per_node:
        fullest = max(each for each in divisors(count) if each < per_node)
        yield (
            f"--num-gpus {count} is not a multiple of {per_node} (GPUs per node)",
            one_of("num_gpus", multiples_beside(count, per_node)) | use(gpus_per_node=fullest),
            "num_gpus",
            "gpus_per_node",
        )


@rule
def devices(plan: "Plan") -> Findings:
    """The number of devices is a multiple of TP x PP x CP, and of ETP x EP x PP."""
    count, layout = plan.hardware.num_gpus, plan.parallelism
    products = {f"{layout.tp} (--tp) x {layout.pp} (--pp) x {layout.cp} (--cp)": layout.replica_size}
    if plan.architecture.expert_dimensions():
        products[f"{layout.etp} (--etp) x {layout.ep} (--ep) x {layout.pp} (--pp)"] = layout.expert_replica_size
    step, per_node = lcm(*products.values()), plan.hardware.gpus_per_node
    counts = multiples_beside(count, step if step <= per_node >= count else lcm(step, per_node))
    for factors, product in products.items():
        if count % product:
            yield (
                f"--num-gpus {count} is not a multiple of {factors} = {product}",
                one_of("num_gpus", counts),
                "num_gpus",
                "ep",
                "etp",
                *REPLICA_AXES,
            )

"""Rules for the type and number of devices."""

from math import lcm

from recipes.checks.registry import divisors, multiples_beside, rule, warning
from recipes.estimate import devices as table
from recipes.spec.accelerators import KINDS, NVIDIA, NVIDIA_ONLY
from recipes.spec.family import find_family
from recipes.spec.faults import Findings, Fix, did_you_mean, either, shown
from recipes.spec.fixes import drop, one_of, use
from recipes.spec.options import as_typed
from recipes.spec.parts import CPU, REPLICA_AXES, TE
from recipes.spec.plan import Plan

MOST_CPU_RANKS, MOST_CPU_PARAMETERS = 32, 300_000_000


@rule
def gpu(plan: Plan) -> Findings:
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
def other_vendor(plan: Plan) -> Findings:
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
def nvidia_only(plan: Plan) -> Findings:
    """User buffers, SHARP, nsys and all that needs Transformer Engine are refused on other makers' devices."""
    if table.vendor_of(plan.hardware.gpu) != NVIDIA:
        for name, value in (plan.changed(lambda option: option.name in NVIDIA_ONLY) | plan.needing(TE)).items():
            message = f"{as_typed(name, value)} needs NVIDIA's libraries, and this plan is for {plan.hardware.gpu}"
            off = use(**{name: False}) if value is True else drop(name)
            yield message, use(precision="bf16") if name == "precision" else off


@rule
def cpu_ranks(plan: Plan) -> Findings:
    """CPU ranks train only models of up to 300 million parameters, on at most 32 ranks."""
    if not plan.hardware.is_cpu:
        return
    preset = find_family(plan.family).preset(plan.model)
    if plan.architecture.parameters > MOST_CPU_PARAMETERS:
        yield (
            f"{plan.model} has {plan.architecture.parameters:,} parameters, too many for --gpu cpu",
            use(model=preset.twin) | use(gpu=None, rehearse=True) if preset.twin else use(gpu="h100"),
        )
    elif plan.hardware.num_gpus > MOST_CPU_RANKS:
        yield (
            f"{plan.hardware.num_gpus:,} CPU ranks are more than the limit of {MOST_CPU_RANKS}",
            use(num_gpus=2) | "name a GPU with --gpu",
        )


@rule
def needs_gpus(plan: Plan) -> Findings:
    """Options that only GPUs can carry out are refused on CPU ranks. A rehearsal lists them as not exercised."""
    if plan.hardware.is_cpu:
        for name, value in plan.needing("gpu", TE).items():
            yield (
                f"{as_typed(name, value)} needs GPUs, and this plan has CPU ranks",
                drop(name) | use(rehearse=True),
                "gpu",
            )


@rule
def nodes(plan: Plan) -> Findings:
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
def devices(plan: Plan) -> Findings:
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

"""The choice of kernels, compiling, FP8, CUDA graphs and Transformer Engine's fusions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from recipes.spec.devices import devices
from recipes.spec.faults import Findings, Fix
from recipes.spec.features.hardware import CPU
from recipes.spec.fixes import drop, use
from recipes.spec.options import TE, as_typed, flag, option
from recipes.spec.rules import rule, warning

if TYPE_CHECKING:
    from recipes.spec.architecture import Architecture
    from recipes.spec.plan import Plan
    from recipes.spec.settings import Settings

FP8_BLOCK = 128  # the side of a block under --fp8-recipe ss
TORCHS_FP8 = "cs"  # the one recipe that runs on torch's kernels
HIDDEN = "the hidden size"

# The least compute capability of each FP8 recipe, and its name.
FP8_NEEDS = {"ds": (8.9, "Ada"), "cs": (8.9, "Ada"), "ss": (9.0, "Hopper"), "mxfp8": (10.0, "Blackwell")}


@dataclass(frozen=True)
class Kernels:
    affects = "method"

    # Unset on CPU ranks, and in plans from before the option. Those take Transformer Engine if it can be imported.
    library: str | None = option(
        None,
        "whose layers run: torch's, or Transformer Engine's; te where a flag needs it, and else torch",
        name="kernels",
        choices=("te", "torch"),
        synonyms={"transformer_engine": "te", "transformer-engine": "te", "pytorch": "torch"},
    )
    compile: bool = option(False, "compile each repeated block; on for GPUs, in the layouts that allow it")
    fp8_recipe: str = option(
        "ds",
        "FP8 scaling: delayed, current, MXFP8, or by sub-channel blocks; torch's kernels have only cs",
        choices=("ds", "cs", "mxfp8", "ss"),
        synonyms={"delayed": "ds", "tensorwise": "cs", "blockwise": "ss"},
        needs=TE,
        aliases=("-fr", "--fp8_recipe"),
    )
    keep_fp8_transpose_cache: bool = option(
        False,
        "keep the transposed FP8 weights when FSDP releases a block",
        needs=TE,
        aliases=("--keep_fsdp_fp8_transpose_cache",),
    )
    cuda_graphs: bool = option(
        False, "replay each language block as a CUDA graph", needs=TE, offered=True, aliases=("-cg", "--cuda_graphs")
    )
    te_op_fuser: bool = option(
        False, "fuse each MLP with Transformer Engine's fuser", needs=TE, offered=True, aliases=("--use_te_op_fuser",)
    )
    te_activation: bool = option(
        False, "use Transformer Engine's activation function", needs=TE, offered=True, aliases=("--use_te_act_func",)
    )
    fp8_activation_input: bool = option(
        False,
        "save the activation function's input for backward in FP8",
        needs=TE,
        offered=True,
        aliases=("--act_func_fp8_input_store",),
    )


def imply_kernels(settings: "Settings") -> None:
    if settings["gpu"] == CPU:
        settings.imply("precision", "fp32", "CPU ranks")  # most processors multiply bf16 many times more slowly
        return
    fp8 = fp8_library(settings["precision"], settings["kernels"], settings.architecture)
    if fp8 == "torch":
        needed_by = None
        settings.imply("fp8_recipe", TORCHS_FP8, "torch's kernels")
    else:
        needed_by = "--precision fp8" if fp8 else _transformer_engine_flag(settings)
    settings.imply("kernels", "te" if needed_by else "torch", needed_by or "GPUs")
    if settings["kernels"] == "te" and settings["cp"] > 1 and settings["precision"] == "fp32":
        settings.imply("precision", "bf16", "Transformer Engine's attention under --cp")
    settings.imply("compile", True, "GPUs")
    if obstacle := compile_obstacle(settings, settings.architecture):
        name, reason = obstacle
        settings.imply("compile", False, f"{as_typed(name, settings[name])}: {reason}")


def fp8_library(precision: str, library: str | None, architecture: "Architecture") -> str | None:
    """Whose kernels multiply in FP8, if any do. By default Transformer Engine's, for a model that has its layers."""
    return (library or ("te" if "fp8" in architecture.offers else "torch")) if precision == "fp8" else None


def _transformer_engine_flag(settings: "Settings") -> str | None:
    """The first setting that only Transformer Engine's layers can carry out, as it is typed."""
    options = settings.options
    changed = (name for name, option in options.items() if option.needs == TE and settings[name] != option.default)
    return next((as_typed(name, settings[name]) for name in changed), None)


def compile_obstacle(settings: Mapping[str, Any], architecture: "Architecture") -> tuple[str, str] | None:
    """The option that keeps a block from being compiled, and the reason."""
    if settings["kernels"] == "te":
        return "kernels", "torch cannot trace Transformer Engine's layers"
    if reason := architecture.compile_obstacle():
        return "init_from", reason
    if architecture.expert_dimensions() and settings["precision"] == "fp32":
        return "precision", "torch compiles the experts' grouped products only in bf16"
    return None


def gathers_fp8_blocks(plan: "Plan") -> bool:
    """Whether ranks gather their parts of a sequence as square blocks of FP8, which must then be whole."""
    return plan.kernels.fp8_recipe == "ss" and plan.parallelism.sequence_parallel


@rule
def kernels(plan: "Plan") -> Findings:
    """Transformer Engine's options need its layers, which diffusers' models lack. Under CP, it needs bf16."""
    library = plan.kernels.library
    if library == "torch":
        needing = plan.needing(TE)
        if plan.fp8_library and plan.kernels.fp8_recipe != TORCHS_FP8:  # `needing` passes over a default, such as ds
            needing["fp8_recipe"] = plan.kernels.fp8_recipe
        for name, value in needing.items():
            yield (
                f"{as_typed(name, value)} needs Transformer Engine, which --kernels torch turns off",
                use(kernels="te") | drop(name),
            )
    if library == "te" and plan.was_given("kernels") and "fp8" not in plan.architecture.offers:
        yield f"{plan.model} has no Transformer Engine layers", use(kernels="torch")
    elif library == "te" and plan.parallelism.cp > 1 and plan.training.precision == "fp32":
        yield "Transformer Engine has no fp32 attention under --cp", use(precision="bf16"), "cp", "precision"


@rule
def compiling(plan: "Plan") -> Findings:
    """A block compiles with torch's kernels. Experts compile in bf16."""
    if plan.kernels.compile and (obstacle := compile_obstacle(plan.settings, plan.architecture)):
        name, reason = obstacle
        fix = use(kernels="torch") | drop("compile") if name == "kernels" else drop("compile")
        yield f"--compile cannot run with {as_typed(name, plan.settings[name])}: {reason}", fix, name


@rule
def not_offered(plan: "Plan") -> Findings:
    """CUDA graphs, TP overlap and the fused MLP options need a dense Llama decoder."""
    offers = plan.architecture.offers
    for name, value in plan.changed(lambda option: option.offered and option.name not in offers).items():
        if name in ("control_data", "references"):  # without them, it would learn another task
            yield (
                f"{plan.model} takes no {as_typed(name, value)}",
                "give a --model that starts from an image; --help lists them",
            )
        else:
            yield f"{as_typed(name, value)} would not reach the layers of {plan.model}", drop(name)


@rule
def fp8_gpu(plan: "Plan") -> Findings:
    """FP8 needs Ada or newer; its sub-channel recipe, Hopper or newer; MXFP8, a Blackwell of the data centre."""
    gpu, scaling = devices().get(plan.hardware.gpu), plan.kernels.fp8_recipe
    least, generation = FP8_NEEDS[scaling]
    if plan.training.precision == "fp8" and gpu and gpu.capability and gpu.capability < least:
        yield (
            f"FP8 with --fp8-recipe {scaling} needs {generation} (compute capability {least}) or newer, "
            f"and {plan.hardware.gpu} has {gpu.capability}",
            use(fp8_recipe="cs") if gpu.capability >= FP8_NEEDS["cs"][0] else use(precision="bf16"),
            "gpu",
            "fp8_recipe",
        )
    elif plan.training.precision == "fp8" and scaling == "mxfp8" and gpu and (gpu.capability or 0) >= 12:
        message = f"Transformer Engine has no MXFP8 for {plan.hardware.gpu}, of compute capability {gpu.capability}"
        yield message, use(fp8_recipe="cs"), "gpu", "fp8_recipe"


@rule
def fp8_sides(plan: "Plan") -> Findings:
    """In Transformer Engine, the tokens and the widths of an FP8 product are multiples of 16, or of 32 under MXFP8."""
    if plan.fp8_library == "te" and "fp8" in plan.architecture.offers:
        multiple = 32 if plan.kernels.fp8_recipe == "mxfp8" else 16
        sides = plan.architecture.fp8_sides(plan.data, plan.parallelism)
        if gathers_fp8_blocks(plan) and sides[HIDDEN] % FP8_BLOCK:
            message = f"{HIDDEN}: {sides[HIDDEN]} is not a multiple of {FP8_BLOCK}, which --fp8-recipe ss gathers"
            yield message, use(fp8_recipe="cs"), "fp8_recipe", "sequence_parallel"
        elif name := next((name for name, size in sides.items() if size % multiple), None):
            message = f"{name}: {sides[name]} is not a multiple of {multiple}, which FP8 needs"
            yield message, _even_sides(plan, name, multiple) | use(precision="bf16"), "precision"


def _even_sides(plan: "Plan[Any, Any]", name: str, multiple: int) -> Fix:
    """Changes that may make this side a multiple. Each is tried before it is shown."""
    data = plan.data
    if name == "--text-length":
        return use(text_length=-(-data.text_length // multiple) * multiple)
    if "patches" not in name:
        return use(tp=max(plan.parallelism.tp // 2, 1))
    step = 4 * multiple  # pixels; a square of them has a multiple of patches
    rounded = {side: max(round(getattr(data, side) / step), 1) * step for side in ("height", "width")}
    return use(buckets=False) if data.buckets else use(**rounded)


@rule
def fp8_on_torch(plan: "Plan") -> Findings:
    """On torch's kernels, FP8 needs whole matrices in bf16. So it excludes TP and quantized weights."""
    if plan.fp8_library == "torch" and plan.parallelism.tp > 1:
        message = f"--precision fp8 cannot run with --tp {plan.parallelism.tp} on torch's kernels"
        yield message, use(kernels="te") | use(tp=1), "tp", "kernels"
    if plan.fp8_library == "torch" and plan.tuning.quantize:
        message = f"--precision fp8 cannot run with --quantize {plan.tuning.quantize}"
        yield message, use(precision="bf16") | drop("quantize"), "quantize", "precision"


@warning
def fp8_unknown(plan: "Plan") -> Findings:
    """FP8 is asked of a GPU whose compute capability is not known."""
    gpu = devices().get(plan.hardware.gpu)
    if plan.training.precision == "fp8" and not plan.hardware.is_cpu and not (gpu and gpu.capability):
        yield f"it is not known whether {plan.hardware.gpu} has FP8", "give its capability in devices.yaml"


@rule
def fp8_details(plan: "Plan") -> Findings:
    """FP8's recipe and transpose cache need FP8, and the cache needs FSDP."""
    is_fp8 = plan.training.precision == "fp8"
    if not is_fp8 and plan.was_given("fp8_recipe"):
        yield f"--fp8-recipe has no effect with --precision {plan.training.precision}", drop("fp8_recipe"), "precision"
    if plan.kernels.keep_fp8_transpose_cache and not (is_fp8 and plan.sharding.fsdp):
        yield (
            "--keep-fp8-transpose-cache has no effect without FP8 and FSDP",
            drop("keep_fp8_transpose_cache"),
            "precision",
            "fsdp",
        )


def _saving(plan: "Plan") -> dict[str, Fix]:
    """The settings that change what is saved for backward, each with the fix that turns it off."""
    memory = plan.memory
    recompute = {as_typed("recompute", memory.recompute): use(recompute="none")} if memory.recompute != "none" else {}
    return recompute | {
        flag(name): use(**{name: 0}) for name in ("offload_layers", "swap_blocks") if getattr(memory, name)
    }


@rule
def fp8_activations(plan: "Plan") -> Findings:
    """Recompute and offload do not carry Transformer Engine's FP8 scales, so they exclude its FP8."""
    if plan.fp8_library == "te":
        for setting, off in _saving(plan).items():
            message = f"--precision fp8 cannot run with {setting} on Transformer Engine's kernels"
            yield message, use(kernels="torch") | use(precision="bf16") | off, "recompute"


@rule
def cuda_graphs(plan: "Plan") -> Findings:
    """A CUDA graph replays fixed addresses, which FSDP, recompute and offload change."""
    if plan.kernels.cuda_graphs:
        for setting in (*(["FSDP"] if plan.sharding.fsdp else []), *_saving(plan)):
            yield f"--cuda-graphs cannot run with {setting}", use(cuda_graphs=False)


@rule
def fused_adapters(plan: "Plan") -> Findings:
    """LoRA wraps single linear layers, which the fused MLP and TP overlap would bypass."""
    if plan.tuning.finetune == "lora":
        for name in plan.changed(lambda option: option.name in ("te_op_fuser", "tp_comm_overlap")):
            yield f"{flag(name)} cannot run with --finetune lora", drop(name)


@rule
def fuser(plan: "Plan") -> Findings:
    """Transformer Engine's fuser has its own activation function, and lacks some recipes of FP8."""
    kernels, gpu = plan.kernels, devices().get(plan.hardware.gpu)
    if kernels.te_op_fuser and kernels.te_activation:
        yield "--te-op-fuser has Transformer Engine's activation function already", drop("te_activation"), "te_op_fuser"
    lacking = ("ss", "ds") if gpu and (gpu.capability or 0) >= 12 else ("ss",)
    if kernels.te_op_fuser and plan.training.precision == "fp8" and kernels.fp8_recipe in lacking:
        message = f"--te-op-fuser cannot run with --fp8-recipe {kernels.fp8_recipe} on {plan.hardware.gpu}"
        yield message, use(fp8_recipe="cs") | drop("te_op_fuser"), "fp8_recipe", "te_op_fuser"

"""`--trace`: the plan's own worker runs for two steps on the emulated GPU, which stands in for all other ranks."""

import json
import os
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

from launchers.emulator.build import library_for
from launchers.emulator.machine import Machine
from launchers.emulator.timeline import Work, replay
from launchers.environment import worker_variables
from launchers.local import failure_of
from launchers.run_folder import RunFolder
from launchers.stopping import stop_signals_interrupt
from launchers.task import LAUNCHER_PID, code_variables, worker_python
from recipes.api.recipe import Recipe
from recipes.checks.downloads import uncached
from recipes.checks.installed import stack_faults
from recipes.checks.toolchain import TOOLS, toolchain_faults
from recipes.estimate.passes import microbatches
from recipes.estimate.peak import stage_bytes
from recipes.estimate.reserve import reserve
from recipes.models.hf_vision import HuggingFaceVision
from recipes.resolving.defaults import revised
from recipes.spec.accelerators import NVIDIA
from recipes.spec.devices import BUILT_IN, PRESET_GPU, devices, size, vendor_of
from recipes.spec.faults import Fault, refusal
from recipes.spec.features.recording import Recording
from recipes.spec.features.saving import Saving
from recipes.spec.fixes import advice, drop

MOST_SECONDS = 1800
WORK = "recipes.backend.tracing.step:traced"
BUBBLE = "the pipeline's bubble"
LOGGER = "launchers.emulator.inside.work:logged"
BATCHES = ("micro_batch_size", "global_batch_size")
SYNTHETIC: dict[str, Any] = {"path": None, "val_data": None, "val_fraction": None, "buckets": False, "pack": None}
SYNTHETIC |= {"tokenizer": None, "hf_tokenizer": False, "encoders": None, "encode_once": False, "control_data": ()}


@dataclass(frozen=True)
class Trace:
    """What the fullest of the traced ranks held at most."""

    stage: int  # of the pipeline
    tensor_bytes: int
    reserved_bytes: int  # by torch's allocator, for those tensors
    peak_bytes: int  # with the estimate's figures for CUDA's context and NCCL's buffers
    estimated_tensor_bytes: int
    estimated_peak_bytes: int
    work: Work | None  # of a whole step, on the slower stage. None where the emulator cannot see all its kernels.
    device: str = "emulated"


def trace_faults(recipe: Recipe) -> list[Fault]:
    """Why this Python cannot trace the recipe."""
    faults = stack_faults(recipe) or toolchain_faults(recipe, TOOLS.keys() - {"libcuda"})  # the emulator is that
    return [
        Fault("trace", f"--trace runs the plan here, and {each.message}", drop("trace") | advice(each.fix))
        for each in faults
    ]


def traceable(recipe: Recipe, is_remote: bool = False) -> tuple[Recipe, list[str]]:
    """The recipe as it can be traced here, and a sentence for each way in which that differs."""
    differences = []
    if recipe.hardware.is_cpu:
        recipe = revised(recipe, {"gpu": PRESET_GPU})
        differences.append(f"the plan is for CPU ranks, and was traced with --gpu {PRESET_GPU}")
    elif vendor_of(recipe.hardware.gpu) != NVIDIA:
        differences.append(f"only NVIDIA's GPUs are emulated, so this is an H100 with {recipe.hardware.gpu}'s memory")
        recipe = replace(recipe, hardware=replace(recipe.hardware, gpu=PRESET_GPU))
    if is_remote or any(each.option == "tokenizer" for each in uncached(recipe)):
        why = "the plan's files are on the cluster" if is_remote else "the tokenizer is not in the cache"
        if isinstance(recipe.architecture, HuggingFaceVision):
            raise refusal("trace", f"--trace needs the model's processor, and {why}", drop("trace"))
        if recipe.data.rows_per_sample > 1:  # as many sequences, each by itself
            batch = replace(recipe.batch, **{name: 2 * getattr(recipe.batch, name) for name in BATCHES})
            recipe = replace(recipe, batch=batch, data=replace(recipe.data, objective="next-token"))  # type: ignore[call-arg]
        differences.append(f"{why}, so the batches were synthetic, and there was no validation or sample")
        data = replace(recipe.data, **{name: value for name, value in SYNTHETIC.items() if hasattr(recipe.data, name)})
        recipe = replace(recipe, data=data, records=Recording(), saving=Saving(save=recipe.saving.save))
        recipe = replace(recipe, communication=replace(recipe.communication, nccl_communicator_config=None))
    return recipe, differences


def trace(recipe: Recipe) -> Trace:
    """Trace the first and the last stage of the pipeline. Raises RecipeError if either fails."""
    library = library_for(worker_python(), os.environ | code_variables())
    stages = sorted({0, recipe.parallelism.pp - 1})
    traces = [_trace_stage(recipe, stage, library) for stage in stages]
    slowest = max((each.work for each in traces if each.work), key=lambda each: each.modelled_seconds, default=None)
    return replace(max(traces, key=lambda each: each.peak_bytes), work=slowest)


def _trace_stage(recipe: Recipe, stage: int, library: Path) -> Trace:
    hardware, estimated = recipe.hardware, stage_bytes(recipe, stage)
    outside = reserve(recipe, estimated.tensors).outside_torch
    machine = Machine(hardware.gpu, hardware.gpus_per_node, hardware.gpu_memory_gb, outside, alone=True)
    with TemporaryDirectory(prefix="trace-") as home, stop_signals_interrupt():
        short, rank = _shortened(recipe), stage * hardware.num_gpus // recipe.parallelism.pp
        logs = [Path(home, name) for name in ("step.log", "half.log")][: 1 + (short.batch != recipe.batch)]
        found = _run(short, rank, machine, library, logs)
        work = None if "error" in found else _work_of(recipe, microbatches(short), logs)
    if found.get("is_out_of_memory"):
        message = f"the traced job ran out of the {hardware.gpu_memory_gb:g} GB of {hardware.gpu}, at {found['line']}"
        fix = "--recompute full, --fsdp or a smaller micro batch; megarecipes search lists the layouts that fit"
        raise refusal("trace", f"{message}; the estimate was {size(estimated.total)}", fix)
    if "error" in found:
        message = f"the traced job failed{(found.get('line') and ' at ' + found['line']) or ''}: "
        fix = "mend the cause; if it is code that needs true values, which the emulated GPU lacks, drop --trace"
        raise refusal("trace", message + " ".join(found["error"].split())[:600], fix)
    peak = found["reserved_bytes"] + outside
    return Trace(stage, found["tensor_bytes"], found["reserved_bytes"], peak, estimated.tensors, estimated.total, work)


def _work_of(recipe: Recipe, traced: int, logs: list[Path]) -> Work | None:
    """A step with all its micro batches, from the logs of one with `traced` of them and one with half as many."""
    if recipe.kernels.library == "te" or not all(map(Path.exists, logs)):  # a resumed run may have one step left
        return None
    device, layout = devices().get(recipe.hardware.gpu, BUILT_IN[PRESET_GPU]), recipe.parallelism
    work, *half = (replay(log, device, recipe.hardware.gpus_per_node) for log in logs)
    count = microbatches(recipe)
    work = work.beyond(half[0], (count - traced) / (traced / 2)) if half else work
    if layout.pp > 1:  # the emulated peers never keep a stage waiting
        work.seconds[BUBBLE] = work.modelled_seconds / count * (layout.pp - 1) / layout.vp
    return work


def _shortened(recipe: Recipe) -> Recipe:
    """With only the micro batches that fill the pipeline twice, short samples, and no logger or profiler."""
    batch, records = recipe.batch, recipe.records
    most = batch.micro_batch_size * recipe.data_parallel_size * 2 * max(recipe.parallelism.pp, 2)
    sampling = Recording(sample_prompt=records.sample_prompt, sample_image=records.sample_image, sample_steps=2)
    return replace(
        recipe,
        batch=replace(batch, global_batch_size=min(batch.global_batch_size, most)),
        training=replace(recipe.training, val_every=1, max_steps=max(recipe.training.max_steps, 3)),
        records=sampling,
    )


def _run(recipe: Recipe, rank: int, machine: Machine, library: Path, logs: list[Path]) -> dict[str, Any]:
    """Run one rank's worker, in the folder of its logs of work."""
    node, local = divmod(rank, machine.num_gpus)
    place = {"RANK": rank, "LOCAL_RANK": local, "GROUP_RANK": node, "WORLD_SIZE": recipe.hardware.num_gpus}
    place |= {"LOCAL_WORLD_SIZE": machine.num_gpus, "TORCHELASTIC_RUN_ID": 0, LAUNCHER_PID: os.getpid()}
    modest = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}  # others use a login node too
    home = logs[0].parent
    result = home / "result.json"
    work = {"function": WORK, "result": str(result), "logger": LOGGER, "logs": [*map(str, logs)]}
    folder = RunFolder.for_checked(recipe, home, work)
    variables = worker_variables(recipe) | modest | machine.variables(library, home)
    variables |= {"PYTHONSAFEPATH": "1"} | {name: str(value) for name, value in place.items()}
    command = [worker_python(), "-m", "launchers.worker", quote(os.fsencode(folder.path), safe="")]
    try:
        done = subprocess.run(command, env=variables, input=b"", capture_output=True, timeout=MOST_SECONDS)
    except subprocess.TimeoutExpired:
        raise refusal("trace", f"the traced job took over {MOST_SECONDS} seconds", drop("trace")) from None
    if result.exists():
        return json.loads(result.read_bytes())
    log = folder.log(rank).read_bytes() if folder.log(rank).exists() else done.stderr
    # After a crash, Python lists its threads and modules. What the crashing library said comes before that.
    said = log.decode(errors="replace").partition("Fatal Python error")[0].strip().rpartition("\n")[2]
    last_words = "" if folder.errors() else f"; its log ends: {said[-300:]}"
    return {"error": failure_of(folder, rank, done.returncode)["message"] + last_words}

"""A rehearsal: a recipe's strategy flags, on its tiny twin, on CPU ranks."""

from dataclasses import replace

from recipes.models.hf_text import HuggingFace
from recipes.resolving.defaults import resolve
from recipes.resolving.dimensions import dimensions
from recipes.spec.family import find_family, preset_of
from recipes.spec.features.hardware import CPU
from recipes.spec.features.memory import PARTIAL
from recipes.spec.features.optimizer import Optimizer
from recipes.spec.features.parallelism import Parallelism
from recipes.spec.features.recording import SAMPLE_OPTIONS
from recipes.spec.options import TE, as_typed, assignments, flag, options_of
from recipes.spec.plan import IMPLIED, P, Plan


def rehearsal_of(plan: P) -> P:
    family = find_family(plan.family)
    preset = preset_of(plan)
    left_out = plan.needing("gpu", TE)
    is_resized = plan.custom.arch or plan.custom.num_layers or plan.custom.hidden_size
    if preset.is_twin and plan.hardware.is_cpu and not left_out and not is_resized:
        return plan
    settings = {name: value for name, value in plan.settings.items() if value is not None and name not in left_out}
    # A full model's length, learning rate and kernels would make a poor rehearsal, unless they were asked for.
    if_given = {"max_steps", "kernels", "compile", *(option.name for option in options_of(Optimizer))}
    kept = {
        name: value
        for name, value in settings.items()
        if not family.options[name].full_size and (name not in if_given or plan.was_given(name))
    }
    if not plan.data.suits_any_size:
        for name in (*(option.name for option in options_of(family.parts["data"])), *SAMPLE_OPTIONS):
            kept.pop(name, None)
    if "precision" in left_out:
        kept["precision"] = "bf16"
    if kept["recompute"] in PARTIAL and not kept.get("compile"):
        kept["recompute"] = "full"
    # Two ranks on an axis run the same code as eight, and two blocks the same as twenty.
    for name in (
        *(option.name for option in options_of(Parallelism)),
        "fsdp_shard_size",
        "recompute_layers",
        "offload_layers",
        "swap_blocks",
        "save_every",
        "sample_every",
    ):
        if name in kept and kept[name] > 2:
            kept[name] = 2
    # The twin takes the changes of kind, such as tied embeddings, and none of size.
    usual = dimensions(preset.architecture)
    kinds = {path: v for path, v in dimensions(plan.architecture).items() if isinstance(v, bool) and v != usual[path]}
    changes = {"gpu": CPU, "arch": tuple(assignments(kinds))} if kinds else {"gpu": CPU}
    small = family.preset(preset.twin) if preset.twin else preset
    if preset.twin and isinstance(plan.architecture, HuggingFace):
        from recipes.resolving.hf import twin_of  # only for such a model, to keep a dry run quick

        small = replace(small, architecture=twin_of(plan.architecture))
    twin = resolve(family, small, kept | changes)
    # Kept values keep their origin, so that the plan still says what was given and what implied the rest.
    origins = {name: origin for name, origin in twin.origins if name not in kept} | {"gpu": f"{IMPLIED}--rehearse"}
    origins |= {name: origin for name, origin in plan.origins if name in kept and name not in left_out}
    return plan.like(replace(twin, origins=tuple(origins.items())))


def not_exercised(plan: Plan) -> list[str]:
    """What a recipe would use on GPUs, and CPU ranks leave out."""
    found = ["NCCL, and the overlap of communication with compute", "the GPU's own kernels"]
    if plan.kernels.compile and not plan.was_given("compile"):
        partly = f", and with it --recompute {plan.memory.recompute}" if plan.memory.recompute in PARTIAL else ""
        found.append(f"compiling the blocks{partly}; give --compile to rehearse that too")
    if plan.sharding.nccl_ub:
        found.append("NCCL user buffer registration (--nccl-ub)")
    for name in filter(plan.settings.get, ("offload_layers", "swap_blocks", "offload_optimizer")):
        found.append(f"transfers between GPU and host memory ({flag(name)})")
    if not plan.data.suits_any_size and not (
        find_family(plan.family).preset(plan.model).is_twin and plan.hardware.is_cpu
    ):
        found.append("the features in --data, which do not fit the twin; it trains on synthetic ones")
    return found + [as_typed(name, value) for name, value in plan.needing("gpu", TE).items()]

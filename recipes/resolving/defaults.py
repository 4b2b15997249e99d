"""From the options that a user gave to a Plan. A given value is never changed; only unset ones are filled in."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import lcm
from typing import Any

from recipes.estimate.state import state_within
from recipes.files.memo import from_memory, remembered
from recipes.resolving.course import course_of
from recipes.resolving.dimensions import resized
from recipes.resolving.earlier import inherited
from recipes.resolving.scheduler import implied_by_scheduler
from recipes.spec.data import FIXED_LENGTH
from recipes.spec.family import Family, Preset, find_family, preset_of
from recipes.spec.features.batch import AUTO, imply_batch, imply_sharing
from recipes.spec.features.fsdp import imply_sharding
from recipes.spec.features.hardware import imply_hardware
from recipes.spec.features.kernels import imply_kernels
from recipes.spec.features.memory import imply_recompute
from recipes.spec.features.optimizer import imply_learning
from recipes.spec.features.parallelism import imply_divisors, imply_layout
from recipes.spec.features.recording import imply_profile
from recipes.spec.features.saving import imply_saving
from recipes.spec.features.training import LENGTHS
from recipes.spec.features.tuning import imply_frozen_towers
from recipes.spec.options import as_typed, make_part
from recipes.spec.plan import DETECTED, IMPLIED, TO_FIT, A, D, P, Plan
from recipes.spec.settings import Implied, Settings

FSDP_NEEDS = ("fsdp", "distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather")
MOST_STATE = 2 / 3  # of a GPU, before FSDP turns itself on. Activations need the rest.
# In this order, since each may depend on those before it.
IMPLICATIONS = (
    imply_frozen_towers,
    imply_learning,
    imply_sharding,
    imply_recompute,
    imply_saving,
    imply_profile,
    imply_layout,
    imply_sharing,
    imply_hardware,
    imply_batch,
    imply_kernels,
)
RESIZING = ("arch", "num_layers", "hidden_size")


def resolve(
    family: Family[A, D],
    preset: Preset[A],
    given: Mapping[str, Any],
    detected: Mapping[str, Any] | None = None,
    reads_samples: bool = True,
) -> Plan[A, D]:
    """Fill in every option that was not given.

    `given` holds accepted options, and `detected` what was found on the machine that will run the plan. Without
    `reads_samples`, nothing follows from the size of --data.
    """
    if given.get("micro_batch_size") == AUTO:
        given = {**given, "micro_batch_size": 1}  # until the sizer has the rest of the recipe to go by
    if any("/" in given.get(name, "") for name in ("data", "val_data")):
        from recipes.resolving.data import with_hub_data  # only when there is data, to keep a dry run quick

        given = {**given, **with_hub_data(given)}
    if not preset.architecture.is_resizable:
        from recipes.resolving.hf import with_its_model  # only for such a model, to keep a dry run quick

        preset = with_its_model(preset, given)
    implied = _start(preset, given, inherited(given, family))
    again = partial(_resolve, family, preset, given, detected or {}, implied)  # with what has been implied since
    plan = again()
    # Every data parallel rank holds the whole state unless FSDP is on, so turn it on where that leaves little room.
    free_to_shard = (
        all(given.get(name, True) for name in FSDP_NEEDS)
        and not given.get("cuda_graphs")
        and not (plan.sharding.nccl_ub and given.get("fsdp_double_buffer") is False)
        and not (plan.training.grad_precision == "bf16" and plan.parallelism.tp > 1)
        and (plan.parallelism.etp == plan.parallelism.tp or not plan.architecture.expert_dimensions())
        and plan.parallelism.pp == plan.parallelism.ep == 1
        and plan.data_parallel_size * plan.parallelism.cp > 1
    )
    if free_to_shard and not plan.sharding.fsdp and not state_within(plan, MOST_STATE):
        implied["fsdp"] = True, "the size of the model"
    if plan.saving.init_from and not plan.saving.resume:
        implied |= implied_by_scheduler(plan)
    if plan.saving.init_adapter and not plan.saving.resume:
        from recipes.resolving.adapter import implied_by_adapter

        key = "adapter", plan.saving.init_adapter, *map(given.get, ("lora_rank", "lora_separate", "tp"))
        implied |= remembered(key, partial(implied_by_adapter, plan))
    plan = again() if implied else plan
    if plan.data.path:
        from recipes.resolving.data import implied_by_added_tokens, implied_by_unlearned_tokens

        if "added_tokens" not in {*given, *implied} and (added := implied_by_added_tokens(plan)):
            implied |= added
            plan = again()
        may_train_tokens = plan.tuning.finetune == "lora" and plan.saving.init_from and "lora_tokens" not in implied
        if may_train_tokens and (unlearned := implied_by_unlearned_tokens(plan)):
            implied |= unlearned
            plan = again()
    is_counted = plan.data.path and reads_samples and (not preset.is_twin or given.keys() & LENGTHS[1:])
    if not (is_counted or plan.training.max_tokens):
        return plan
    from recipes.resolving.length import with_length  # only when there is data, to keep a dry run quick

    return with_length(plan, implied, again, None if preset.is_twin or not is_counted else course_of(plan))


def _start(preset: Preset, given: Mapping[str, Any], kept: Implied) -> Implied:
    """Published weights imply fine-tuning, and the other way round. A resumed run keeps what it had."""
    implied: Implied = {}
    if given.get("init_from"):
        implied["finetune"] = ("lora", "--init-adapter") if given.get("init_adapter") else ("full", "--init-from")
    elif given.get("finetune", "none") != "none" and given.get("data") and not given.keys() & RESIZING:
        implied["init_from"] = preset.published, as_typed("finetune", given["finetune"])
    return implied | {name: each for name, each in kept.items() if name != "max_steps" or not given.keys() & LENGTHS}


def revised(plan: P, changes: Mapping[str, Any], keeps_choices: bool = True) -> P:
    """Resolve again, from the options that were given for `plan` and these changes. None unsets one.

    No file is read again. The choices that made the plan fit stay, if it `keeps_choices`.
    """
    family = find_family(plan.family)
    chosen = [name for name in plan.settings if plan.implied_by(name) == TO_FIT and name not in changes]
    chosen = chosen if keeps_choices else []
    kept = {name: value for name, value in plan.settings.items() if plan.was_given(name) or name in chosen}
    device: dict[str, Any] = {"gpu": plan.hardware.gpu, "gpu_memory_gb": plan.hardware.gpu_memory_gb}
    if "gpu" in changes:
        device = {}
    if plan.origin("num_gpus") == DETECTED:
        device |= {"num_gpus": plan.hardware.num_gpus}
    if plan.origin("gpus_per_node") == DETECTED and "num_gpus" not in changes:
        device |= {"gpus_per_node": plan.hardware.gpus_per_node}
    if plan.origin("arch") == DETECTED:
        device |= {"arch": plan.custom.arch}
    given = {name: value for name, value in (kept | dict(changes)).items() if value is not None}
    with from_memory():
        found = resolve(family, preset_of(plan), given, device)
    return plan.like(
        replace(found, origins=tuple((dict(found.origins) | dict.fromkeys(chosen, IMPLIED + TO_FIT)).items()))
    )


def with_choices(plan: P, choices: Mapping[str, Any]) -> P:
    """The plan with these values for options that were not given, on the same devices and with the same batch."""
    before, held = plan.settings, ("num_gpus", "gpus_per_node", "global_batch_size")
    found = revised(plan, {name: before[name] for name in held} | dict(choices))
    after, origins = found.settings, dict(plan.origins)
    for name, value in after.items():
        has_moved = value != before[name]
        if name in choices:
            if has_moved or (name in ("vp", "etp") and plan.implied_by(name)):  # these two followed the old layout
                origins[name] = IMPLIED + TO_FIT
        elif name not in held and (has_moved or plan.implied_by(name)):
            origins[name] = found.origin(name)
    return replace(found, origins=tuple(each for each in origins.items() if each[1] != "default"))


def _resolve(
    family: Family[A, D],
    preset: Preset[A],
    given: Mapping[str, Any],
    detected: Mapping[str, Any],
    implied: Implied,
) -> Plan[A, D]:
    defaults = {name: option.default for name, option in family.options.items()} | dict(preset.defaults)
    if given.get("finetune", implied.get("finetune", ["none"])[0]) != "none":
        defaults |= {**family.finetune_defaults, **(preset.defaults if preset.is_twin else {})}
    if "num_gpus" in detected and "num_gpus" not in given:
        detected = {**detected, **_usable(detected, given)}
    settings = Settings(family.options, defaults, {**detected, **given}, implied, preset.is_twin)
    settings.origins |= {name: DETECTED for name in detected if name not in given}
    for name, (value, reason) in implied.items():
        settings.imply(name, value, reason)
    if "max_steps" in implied and "max_steps" not in given:
        settings.origins["max_steps"] = IMPLIED + implied["max_steps"][1]  # even where that is its default
    edits = "control_data" in preset.architecture.offers
    if edits and settings["control_data"]:
        settings.imply("references", len(settings["control_data"]), "--control-data")
    if settings["data"]:
        _imply_from_data(settings, family, implied, edits)
    if "arch" in detected and "arch" in given:
        settings["arch"] = (*detected["arch"], *given["arch"])
    whole = resized(preset.architecture, settings)
    settings.architecture = architecture = whole.for_data(make_part(family.data, settings))
    for found in architecture.implications(settings):
        if found[0] not in implied:
            settings.imply(*found)
    if whole != preset.architecture:
        imply_divisors(settings)
    for imply in IMPLICATIONS:
        imply(settings)
    parts = {name: make_part(part, settings) for name, part in family.parts.items()}
    return Plan(family.name, preset.name, architecture, **parts, origins=tuple(settings.origins.items()))


def _imply_from_data(settings: Settings, family: Family, implied: Implied, edits: bool) -> None:
    from recipes.resolving.data import implied_by_data  # only when there is data, to keep a dry run quick

    def take(name: str, value: object, reason: str) -> tuple[str, object, str]:
        if name not in implied:
            settings.imply(name, value, reason)
        return name, value, reason

    key = family.name, edits, *map(settings.get, ("data", "control_data", "data_encoding", *FIXED_LENGTH))
    for found in remembered(key, lambda: [take(*each) for each in implied_by_data(family.data, settings, edits)]):
        take(*found)


def _usable(detected: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, int]:
    """As many of the devices at hand as the given layout can use. All of them if it needs more, for a rule to say."""
    tp, pp, cp, ep = (given.get(name, 1) for name in ("tp", "pp", "cp", "ep"))
    needed, count = lcm(tp * cp, given.get("etp", tp) * ep) * pp, detected["num_gpus"]
    return {name: count // needed * needed or count for name in ("num_gpus", "gpus_per_node") if name in detected}

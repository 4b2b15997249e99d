"""From the options that a user gave to a Plan. A given value is never changed; only unset ones are filled in."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from math import ceil, gcd, lcm, prod
from typing import TYPE_CHECKING, Any

from recipes.estimate.devices import BUILT_IN, devices
from recipes.estimate.state import state_within
from recipes.files.memo import from_memory, remembered
from recipes.resolving.course import (
    DPO_LORA_LR,
    DPO_LR,
    LORA_LR,
    PREFERENCE_TUNING,
    PROJECTOR_LR,
    PROJECTOR_TRAINING,
    course_of,
    trains_only_the_projector,
)
from recipes.resolving.dimensions import resized
from recipes.resolving.earlier import Implied, inherited
from recipes.resolving.kernels import compile_obstacle, transformer_engine_flag
from recipes.resolving.scheduler import implied_by_scheduler
from recipes.spec.architecture import Architecture
from recipes.spec.data import FIXED_LENGTH
from recipes.spec.family import Family, Preset, find_family, preset_of
from recipes.spec.options import as_typed, flag, make_part
from recipes.spec.parts import AUTO, CPU, PRESET_GPU, REPLICA_AXES
from recipes.spec.plan import DETECTED, GIVEN, IMPLIED, TO_FIT, A, D, P, Plan
from recipes.spec.recording import PROFILED_STEPS
from recipes.spec.saving import IMPLY_SAVE, SAVE_MINUTES

if TYPE_CHECKING:
    from fractions import Fraction

FSDP_NEEDS = ("fsdp", "distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather")
MOST_STATE = 2 / 3  # of a GPU, before FSDP turns itself on. Activations need the rest.
RESIZING = ("arch", "num_layers", "hidden_size")
LENGTHS = ("max_steps", "epochs", "max_tokens")  # the options that each say how long a run is


class Settings(dict[str, Any]):
    """Option values on their way to a recipe, with the origin of each."""

    def __init__(self, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        super().__init__({**defaults, **given})
        self.given = given
        self.origins = dict.fromkeys(given, GIVEN)

    def imply(self, name: str, value: object, reason: str) -> None:
        if name not in self.given and self[name] != value:
            self[name] = value
            self.origins[name] = IMPLIED + reason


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
        and not (given.get("nccl_ub") and given.get("fsdp_double_buffer") is False)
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
    settings = Settings(defaults, {**detected, **given})
    settings.origins |= {name: DETECTED for name in detected if name not in given}
    for name, (value, reason) in implied.items():
        settings.imply(name, value, reason)
    if "max_steps" in implied and "max_steps" not in given:
        settings.origins["max_steps"] = IMPLIED + implied["max_steps"][1]  # even where that is its default
    if settings["data"]:
        _imply_from_data(settings, family, implied)
    if "arch" in detected and "arch" in given:
        settings["arch"] = (*detected["arch"], *given["arch"])
    whole = resized(preset.architecture, settings)
    architecture = whole.for_data(make_part(family.data, settings))
    for found in architecture.implications(settings):
        if found[0] not in implied:
            settings.imply(*found)
    if whole != preset.architecture:
        _imply_divisors(settings, architecture)
    if "freeze" not in given:
        settings["freeze"] = tuple(tower for tower in settings["freeze"] if tower in architecture.towers)
    for name in ("pp", "cp") if settings.get("objective") == "dpo" else ():
        settings.imply(name, 1, "DPO")
    _imply_frozen_projector(settings, architecture, implied)
    _imply_learning(settings, preset, architecture, implied)
    _imply_sharding(settings)
    _imply_recompute(settings)
    _imply_saving(settings)
    _imply_profile(settings)
    _imply_layout(settings, architecture, defaults)
    _imply_sharing(settings, architecture)
    _imply_hardware(settings)
    _imply_batch(settings, preset, defaults, implied)
    _imply_kernels(settings, family, architecture)
    parts = {name: make_part(part, settings) for name, part in family.parts.items()}
    return Plan(family.name, preset.name, architecture, **parts, origins=tuple(settings.origins.items()))


def _imply_from_data(settings: Settings, family: Family, implied: Implied) -> None:
    from recipes.resolving.data import implied_by_data  # only when there is data, to keep a dry run quick

    def take(name: str, value: object, reason: str) -> tuple[str, object, str]:
        if name not in implied:
            settings.imply(name, value, reason)
        return name, value, reason

    key = family.name, *map(settings.get, ("data", "data_encoding", *FIXED_LENGTH))
    for found in remembered(key, lambda: [take(*each) for each in implied_by_data(family.data, settings)]):
        take(*found)


def _usable(detected: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, int]:
    """As many of the devices at hand as the given layout can use. All of them if it needs more, for a rule to say."""
    tp, pp, cp, ep = (given.get(name, 1) for name in ("tp", "pp", "cp", "ep"))
    needed, count = lcm(tp * cp, given.get("etp", tp) * ep) * pp, detected["num_gpus"]
    return {name: count // needed * needed or count for name in ("num_gpus", "gpus_per_node") if name in detected}


def _imply_frozen_projector(settings: Settings, architecture: Architecture, implied: Implied) -> None:
    """Servers such as vLLM refuse an adapter with whole layers in it, and a published projector needs no training."""
    is_published = settings["init_from"] and not settings.get("init_vision") and "projector" in architecture.towers
    if settings["finetune"] == "lora" and is_published and "freeze" not in implied and not settings["resume"]:
        settings.imply("freeze", (*settings["freeze"], "projector"), "LoRA on published weights")


def _imply_learning(settings: Settings, preset: Preset, architecture: Architecture, implied: Implied) -> None:
    if not preset.is_twin and "lr" not in implied:
        if trains_only_the_projector(settings["freeze"]):
            settings.imply("lr", PROJECTOR_LR, PROJECTOR_TRAINING.name)
        elif settings.get("objective") == "dpo":
            settings.imply("lr", DPO_LORA_LR if settings["finetune"] == "lora" else DPO_LR, PREFERENCE_TUNING.name)
        elif settings["finetune"] == "lora":
            settings.imply("lr", LORA_LR, "--finetune lora")
    if "min_lr" in settings.given and settings["lr_schedule"] == "constant":
        settings.imply("lr_schedule", "cosine", "--min-lr")
    if (ratio := settings["warmup_ratio"]) is not None:
        steps = settings["max_steps"]
        settings.imply("warmup_steps", min(ceil(round(ratio * steps, 6)), steps - 1), "--warmup-ratio")
    is_tuned = settings["finetune"] != "none" and (settings["data"] or not preset.is_twin)
    if is_tuned and getattr(architecture, "guidance", False) and "guidance" not in implied:
        settings.imply("guidance", 1.0, "fine-tuning")


def _imply_sharding(settings: Settings) -> None:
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


def _imply_recompute(settings: Settings) -> None:
    if settings["recompute_modules"]:
        settings.imply("recompute", "selective", "--recompute-modules")
    elif "recompute_layers" in settings.given:
        settings.imply("recompute", "full" if settings["recompute_layers"] else "none", "--recompute-layers")
    elif settings["offload_layers"]:
        settings.imply("recompute", "none", "--offload-layers")
    elif settings["precision"] == "fp8":
        settings.imply("recompute", "none", "FP8")
    if settings["recompute"] == "selective":
        settings.imply("recompute_modules", ("core_attn", "mlp"), "--recompute selective")


def _imply_saving(settings: Settings) -> None:
    for name in filter(settings.given.get, IMPLY_SAVE):
        settings.imply("save", True, flag(name))
    if settings["save"] and not settings["save_every"]:
        settings.imply("save_minutes", SAVE_MINUTES, "--save")
    # Published weights come with the tokenizer or the encoders that they were trained with.
    for name, part in (("tokenizer", "tokenizer_config.json"), ("encoders", "vae")):
        source = settings["init_from"]
        if source and name in settings:
            path = os.path.join(source, part)
            if not os.path.isabs(source) or remembered(("exists", path), partial(os.path.exists, path)):
                settings.imply(name, source, "--init-from")


def _imply_profile(settings: Settings) -> None:
    start, stop = settings["profile_start"], settings["profile_stop"]
    if start or stop:
        stop = stop or min(start + PROFILED_STEPS - 1, settings["max_steps"])
        start = start or max(stop - PROFILED_STEPS + 1, 1)
        settings.imply("profile_steps", f"{start}-{stop}", "--profile-start and --profile-stop")


def _imply_divisors(settings: Settings, architecture: Architecture) -> None:
    """Shrink the preset's parallel sizes until they divide dimensions that are not the preset's."""
    experts, expert_size = architecture.expert_dimensions() or (1, 0)
    layers, reason = architecture.pipeline_layers, "the architecture"
    settings.imply("tp", gcd(settings["tp"], expert_size, *architecture.split_dimensions().values()), reason)
    settings.imply("pp", 1 if "pp" in architecture.ruled_out else gcd(settings["pp"], layers), reason)
    settings.imply("vp", gcd(settings["vp"], layers // settings["pp"]), reason)
    settings.imply("ep", gcd(settings["ep"], experts), reason)


def _imply_layout(settings: Settings, architecture: Architecture, defaults: Mapping[str, Any]) -> None:
    """Shrink the preset's parallel sizes until they suit what was given."""
    if settings["fsdp"]:
        settings.imply("pp", 1, "FSDP")
        settings.imply("ep", 1, "FSDP")
    if settings["offload_layers"]:
        settings.imply("pp", 1, "--offload-layers")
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
    if settings["pp"] != defaults["pp"]:
        settings.imply("vp", 1, as_typed("pp", settings["pp"]))
    if architecture.expert_dimensions():
        settings.imply("etp", settings["tp"], flag("tp"))
        if "num_gpus" in settings.given:
            left = max(settings["num_gpus"] // (settings["etp"] * settings["pp"]), 1)
            settings.imply("ep", gcd(settings["ep"], left), "--num-gpus")
    if settings["tp"] > 1 and "sequence_parallel" not in architecture.ruled_out:
        settings.imply("sequence_parallel", True, flag("tp"))


def _imply_sharing(settings: Settings, architecture: Architecture) -> None:
    """Raise CP for a --per-device-batch-size of 1/k, until a replica is a multiple of k devices."""
    share = settings["per_device_batch_size"] and as_fraction(settings["per_device_batch_size"])
    if share and share.numerator == 1 and "cp" not in architecture.ruled_out:
        cp = settings["cp"] * (share * settings["tp"] * settings["pp"] * settings["cp"]).denominator
        if settings.given.get("num_gpus", 0) % (cp * settings["tp"] * settings["pp"]) == 0:
            settings.imply("cp", cp, "--per-device-batch-size")


@cache
def as_fraction(number: float) -> "Fraction | None":
    """The fraction that a decimal stands for, as 0.333 does for a third."""
    from fractions import Fraction  # few plans need it

    fractions = (Fraction(round(number * parts), parts) for parts in range(1, 513))
    return next((each for each in fractions if abs(each - number) <= min(number, 1) / 900), None)


def _imply_hardware(settings: Settings) -> None:
    needed = lcm(settings["tp"] * settings["cp"], settings["etp"] * settings["ep"]) * settings["pp"]
    if settings["fsdp"] and settings["cp"] == 1:
        needed *= 2  # FSDP needs two replicas to shard between
    count, known = _round_up(settings["num_gpus"], needed), devices().get(settings["gpu"])
    per_node = known.per_node if known else 8
    if "gpus_per_node" in settings.given:
        count = _round_up(count, lcm(needed, settings["gpus_per_node"]))
    elif settings["gpu"] != CPU and count > per_node:
        # A preset of one node stays on a part of one, if the layout can. Any other takes whole nodes.
        stays = max(settings["num_gpus"], needed) <= per_node
        count = per_node // needed * needed if stays else _round_up(count, lcm(needed, per_node))
    settings.imply("num_gpus", count, "the layout")
    if "gpus_per_node" not in settings.given:
        count = settings["num_gpus"]
        settings["gpus_per_node"] = count if settings["gpu"] == CPU else min(count, per_node)
    if known and "gpu_memory_gb" not in settings.given:
        settings["gpu_memory_gb"] = float(known.memory_gb)


def _imply_batch(settings: Settings, preset: Preset, defaults: Mapping[str, Any], implied: Implied) -> None:
    # A full preset keeps its work per GPU. A twin keeps its batch, so that its losses compare across layouts.
    wanted = settings["global_batch_size"]
    if not preset.is_twin:
        wanted = max(wanted * settings["num_gpus"] // defaults["num_gpus"], 1)
    replicas = max(settings["num_gpus"] // (settings["tp"] * settings["pp"] * settings["cp"]), 1)
    multiple = replicas * (settings["pp"] if settings["vp"] > 1 else 1)
    reason = "--global-batch-size" if "global_batch_size" in settings.given else ""
    if reason:
        wanted = settings["global_batch_size"]
    elif share := settings["per_device_batch_size"]:
        wanted, reason = max(round((as_fraction(share) or share) * settings["num_gpus"]), 1), "--per-device-batch-size"
    elif "global_batch_size" in implied:
        wanted, reason = implied["global_batch_size"]
    if reason:
        settings.imply("micro_batch_size", gcd(settings["micro_batch_size"], max(wanted // multiple, 1)), reason)
    wanted = _round_up(wanted, settings["micro_batch_size"] * multiple)
    settings.imply("global_batch_size", wanted, reason or "the layout")


def _imply_kernels(settings: Settings, family: Family, architecture: Architecture) -> None:
    if settings["gpu"] == CPU:
        settings.imply("precision", "fp32", "CPU ranks")  # most processors multiply bf16 many times more slowly
        return
    needed_by = transformer_engine_flag(settings, family.options)
    settings.imply("kernels", "te" if needed_by else "torch", needed_by or "GPUs")
    if settings["kernels"] == "te" and settings["cp"] > 1 and settings["precision"] == "fp32":
        settings.imply("precision", "bf16", "Transformer Engine's attention under --cp")
    settings.imply("compile", True, "GPUs")
    if obstacle := compile_obstacle(settings, architecture):
        name, reason = obstacle
        settings.imply("compile", False, f"{as_typed(name, settings[name])}: {reason}")


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple

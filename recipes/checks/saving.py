"""Rules for published weights, checkpoints and resuming."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from math import prod
from typing import Any

from recipes.checks.registry import findings_of, rule, rule_for, warning
from recipes.files.memo import remembered
from recipes.spec.family import find_family
from recipes.spec.faults import Findings, RecipeError, some
from recipes.spec.options import as_typed, flag, options_of
from recipes.spec.plan import DETECTED, SHARED_PARTS, Plan
from recipes.spec.saving import SAVE_OPTIONS
from recipes.stored.checkpoints import required_checkpoint
from recipes.stored.configs import differences, own_config, unknown_keys
from recipes.stored.hub import NotCachedError, json_object
from recipes.stored.migration import read_differently
from recipes.stored.published import MARKS, SingleFile, Source, source_of
from recipes.stored.weights import FLOATS, WeightsError

MODEL_OPTIONS = (
    "finetune",
    "freeze",
    "lora_rank",
    "lora_alpha",
    "lora_targets",
    "lora_separate",
    "lora_tokens",
    "ema",
    "init_from",
    "init_vision",
)
SCHEDULE_OPTIONS = ("max_steps", "lr", "lr_schedule", "min_lr", "warmup_steps", "adam_beta1", "adam_beta2", "adam_eps")
# A resumed run may change these with a warning. Any other option that bears on training needs --allow-changes.
COURSE_OPTIONS = ("seed", "data", "global_batch_size", "precision", "grad_precision", *SCHEDULE_OPTIONS)
# These leave the losses as they are, to rounding; or follow from others, or are compared as the architecture.
NEUTRAL_PARTS = (
    "hardware",
    "parallelism",
    "sharding",
    "communication",
    "kernels",
    "memory",
    "saving",
    "records",
    "custom",
)
NEUTRAL_OPTIONS = {
    "micro_batch_size",
    "per_device_batch_size",
    "epochs",
    "max_tokens",
    "warmup_ratio",
    "encode_once",
    "val_every",
    "val_data",
    "data_check",
    "data_encoding",
    "loader_processes",
}


@rule
def saving(plan: Plan) -> Findings:
    """The options of checkpoints need --save, and their steps are within the run."""
    settings, last = plan.settings, plan.training.max_steps
    for name in filter(plan.was_given, SAVE_OPTIONS):
        if settings[name] and not plan.saving.save:
            yield f"{flag(name)} needs checkpoints, which --no-save turns off", "drop --no-save"
        if name in ("save_every", "stop_after") and settings[name] > last:
            yield f"{as_typed(name, settings[name])} comes after --max-steps {last}", as_typed(name, last), "max_steps"


@rule_for(object, reads_files=True)
def init_from(plan: Plan) -> Findings:
    """Published weights have the preset's config. Those in a folder are whole safetensors, with its parameters."""
    name = plan.saving.init_from
    if not name or plan.saving.resume:
        return
    preset = find_family(plan.family).preset(plan.model)
    is_usual = name == preset.published and plan.architecture == preset.architecture.for_data(plan.data)
    if not (source := source_of(plan, fetches=not is_usual)):
        yield (
            f"neither transformers nor diffusers has {plan.model}" + (" with this --arch" if plan.custom.arch else ""),
            "drop --init-from",
        )
        return
    try:
        if found := differences(source.published, source.config):
            yield f"--init-from {name} is not {plan.model}: {some(found)}", _remedy(plan)
        elif source.is_local:
            yield from _tensor_faults(plan, source)
    except NotCachedError as error:
        if not is_usual:  # whose config is known to be the preset's; the launch fetches it
            yield str(error), f"run `hf download {name}` where there is a network, into that cache; or name a folder"
    except WeightsError as error:
        other = "give the --model that it is, or " if source.is_single_file and source.published.subfolder else ""
        yield str(error), f"{other}name a folder that save_pretrained wrote, or a Hugging Face id"


def _tensor_faults(plan: Plan, source: Source) -> Findings:
    name, tensors = plan.saving.init_from, {key: each.entry for key, each in source.tensors().items()}
    is_own = source.published.is_own_class  # whose files may hold tables of integers, and tensors that it passes over
    if quantized := [key for key, entry in tensors.items() if entry.dtype not in FLOATS and not is_own]:
        yield f"--init-from {name} has quantized {some(quantized, most=3)}", "name the model in bf16, fp16 or fp32"
    seeded = [group for group in plan.architecture.groups if group.tower == "projector" and plan.saving.init_vision]
    model: Any = plan.architecture
    model = replace(model, vocabulary=model.vocabulary - source.added_tokens) if source.added_tokens else model
    wanted = model.parameters + source.published.spare - sum(group.parameters for group in seeded)
    count = sum(prod(entry.shape) for entry in tensors.values())
    if count < wanted or (
        count > wanted and not is_own and own_config(source.published, source.config) is source.config
    ):
        problem = "lacks tensors" if count < wanted else "has unexpected tensors"
        message = f"--init-from {name} {problem}: it has {count:,} parameters, and {plan.model} {wanted:,}"
        yield message, "save the whole model again, with any adapters merged"


@rule
def init_vision(plan: Plan) -> Findings:
    """A vision tower of its own goes with a language model, and leaves a projector that must be trained."""
    if plan.saving.init_vision and not plan.saving.init_from:
        yield "--init-vision needs a language model beside it", "drop --init-vision, or give --init-from", "init_from"
    if plan.saving.init_vision and "projector" in plan.tuning.freeze:
        yield "the projector starts from a seed under --init-vision, and is frozen", "--freeze vision,language"


@rule
def ema(plan: Plan) -> Findings:
    """The moving average is kept for a checkpoint."""
    if plan.optimizer.ema and not plan.saving.save:
        yield "--ema has no effect on a run that saves no checkpoint", "--save", "save"


def _remedy(plan: Plan) -> str:
    if plan.origin("arch") == DETECTED:
        return "choose a model without those settings"
    return "drop --model and --arch, so that the model follows its config"


@warning
def config_keys(plan: Plan) -> Findings:
    """A published config has only keys that its library knows. Any other is passed over, there and here."""
    if not plan.saving.resume and (source := source_of(plan, fetches=False)):
        with contextlib.suppress(WeightsError):  # the rule has said so
            if keys := unknown_keys(source.published, source.config):
                message = f"the config of {plan.saving.init_from} has keys that are not used: {some(keys)}"
                yield message, "none, unless they matter"


@warning
def unused_parts(plan: Plan) -> Findings:
    """A pipeline or a single file holds only parts that the run uses. Any other is named."""
    if plan.saving.resume or not (source := source_of(plan, fetches=False)) or not source.published.subfolder:
        return
    with contextlib.suppress(WeightsError):  # the rule has said so
        if isinstance(source, SingleFile):
            parts = [each for each in source.others() if each not in MARKS]
            fix = "none, unless they differ from those of --encoders"
        else:
            parts, fix = _unused_in_pipeline(plan, source), "none, unless the model was trained with them"
        if parts:
            yield f"--init-from {plan.saving.init_from} has parts that are not used: {some(parts)}", fix


def _unused_in_pipeline(plan: Plan[Any, Any], source: Source) -> list[str]:
    index = source.repository.file("", "model_index.json")
    used = {source.published.subfolder, "scheduler", *(part for part, _ in plan.architecture.encoder_sizes())}
    if not plan.data.caption_dropout:  # a dropped caption is encoded as an empty one
        used.add("force_zeros_for_empty_prompt")
    parts = (name for name, value in (json_object(index) if index else {}).items() if value and value != [None, None])
    return [name for name in parts if name not in used and not name.startswith(("_", "tokenizer"))]


def _saved(plan: Plan) -> tuple[int, Plan] | None:
    try:
        checkpoint = required_checkpoint(plan.saving.resume) if plan.saving.resume else None
        return (checkpoint.step, checkpoint.plan) if checkpoint else None
    except RecipeError:
        return None


def first_step(plan: Plan) -> int:
    """The steps that a resumed run has behind it."""
    return saved[0] if (saved := _saved(plan)) else 0


def _changed_dimensions(old: dict[str, Any], new: dict[str, Any], prefix: str) -> Iterator[str]:
    for name, value in new.items():
        if isinstance(value, dict) and isinstance(old[name], dict):
            yield from _changed_dimensions(old[name], value, f"{prefix}{name}.")
        elif value != old[name]:
            yield f"{prefix}{name}"


@rule_for(object, reads_files=True)
def resume(plan: Plan) -> Findings:
    """A resumed run has a complete checkpoint, the same model and trained parameters, and steps left to run."""
    if plan.saving.resume:
        yield from findings_of(lambda: required_checkpoint(str(plan.saving.resume)).plan)
    if not (saved := _saved(plan)):
        return
    step, before = saved
    if (before.family, before.model) != (plan.family, plan.model):
        message = f"model changes from {before.family} {before.model} to {plan.family} {plan.model}"
        yield message, f"--model {before.model}, with megarecipes {before.family}"
        return
    if changed := list(_changed_dimensions(asdict(before.architecture), asdict(plan.architecture), "architecture.")):
        yield f"this plan changes the checkpoint's {some(changed)}", "drop the flags that change the model"
    old, new = before.settings, plan.settings
    for name in MODEL_OPTIONS:
        if old[name] != new[name]:
            fix = as_typed(name, old[name]) if old[name] is not None else f"drop {flag(name)}"
            yield f"{name} changes the model: {as_typed(name, new[name])}, and the checkpoint has {old[name]}", fix
    has_other_data = plan.saving.allow_changes or any(old[name] != new[name] for name in ("data", "val_data"))
    if new["objective"] == "dpo" and plan.tuning.finetune != "lora" and has_other_data:
        yield "DPO has its reference only for the pairs that the run started with", "give an export to --init-from"
    base, source = required_checkpoint(str(plan.saving.resume)).manifest.get("base"), source_of(before)
    if base and source and os.path.isabs(place := str(before.saving.init_from)):  # an id is fetched at launch
        try:
            source.require(base)
        except WeightsError as error:
            yield (
                f"the checkpoint holds only adapters, and {error}",
                f"put the model that the run started from back in {place}",
            )
    for name in ("max_steps", "stop_after"):
        if new[name] is not None and new[name] <= step:
            yield (
                f"the checkpoint is of step {step}, so {as_typed(name, new[name])} leaves nothing to run",
                as_typed(name, step + 1),
                name,
            )


@rule_for(object, reads_files=True)
def resume_changes(plan: Plan) -> Findings:
    """A resumed run has the data that it had, and each option that bears on training; or else --allow-changes."""
    if plan.saving.allow_changes and not plan.saving.resume:
        yield "--allow-changes has no effect without --resume", "drop --allow-changes", "resume"
    elif not plan.saving.allow_changes and (changes := list(_changes(plan))):
        yield (
            f"this run would not be the one that was saved: {some(changes)}",
            "undo that; or --allow-changes, if it is meant",
        )


def _changes(plan: Plan) -> Iterator[str]:
    if not (saved := _saved(plan)) or saved[1].family != plan.family:
        return
    before, old, new = saved[1], saved[1].settings, plan.settings
    neutral = {option.name for part in NEUTRAL_PARTS for option in options_of(SHARED_PARTS[part])}
    for name in sorted(new.keys() - neutral - NEUTRAL_OPTIONS - {*MODEL_OPTIONS, *COURSE_OPTIONS}):
        follows_other_data = before.data.path != plan.data.path and plan.implied_by(name)
        if old[name] != new[name] and not follows_other_data:
            yield f"{flag(name)} from {old[name]} to {new[name]}"
    stored = required_checkpoint(str(plan.saving.resume)).manifest.get("data")
    if stored and before.data.path == plan.data.path:
        from recipes.reading.fingerprint import fingerprint

        found = remembered(("fingerprint", plan.data.path), lambda: fingerprint(plan))
        if found not in (stored, None):  # other rules name data that cannot be read
            yield f"the samples in {plan.data.path} have been edited, reordered, added or removed"


@warning
def resume_course(plan: Plan) -> Findings:
    """A resumed run that changes its data, seed, batch, precision or schedule departs from the unbroken one."""
    old, new = (saved[1].settings if (saved := _saved(plan)) else plan.settings), plan.settings
    if changed := [
        f"{flag(name)} from {old[name]} to {new[name]}" for name in COURSE_OPTIONS if old[name] != new[name]
    ]:
        yield (
            f"the losses will not be those of an unbroken run: {some(changed)}",
            "drop those flags, unless it is meant",
        )


@warning
def resume_reading(plan: Plan) -> Findings:
    """A run of an earlier release is resumed with today's reading of its data. What differs is named."""
    if _saved(plan) and (found := read_differently(required_checkpoint(str(plan.saving.resume)).manifest["plan"])):
        message = f"this release reads these differently from the one that started the run: {'; '.join(found)}"
        yield message, "none; --show-samples shows how they are read now"

"""Rules for resuming."""

import os
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from recipes.files.memo import remembered
from recipes.spec.faults import Findings, RecipeError, some
from recipes.spec.fixes import drop, use
from recipes.spec.options import as_typed, flag
from recipes.spec.plan import Plan
from recipes.spec.rules import findings_of, rule_for, warning
from recipes.stored.checkpoints import required_checkpoint
from recipes.stored.migration import read_differently
from recipes.stored.published import source_of
from recipes.stored.weights import WeightsError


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
    for name in plan.affecting("model"):
        if old[name] != new[name]:
            fix = use(**{name: old[name]})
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
                use(**{name: step + 1}),
                name,
            )


@rule_for(object, reads_files=True)
def resume_changes(plan: Plan) -> Findings:
    """A resumed run has the data that it had, and each option that bears on training; or else --allow-changes."""
    if plan.saving.allow_changes and not plan.saving.resume:
        yield "--allow-changes has no effect without --resume", drop("allow_changes"), "resume"
    elif not plan.saving.allow_changes and (changes := list(_changes(plan))):
        yield (
            f"this run would not be the one that was saved: {some(changes)}",
            "undo that; or --allow-changes, if it is meant",
        )


def _changes(plan: Plan) -> Iterator[str]:
    if not (saved := _saved(plan)) or saved[1].family != plan.family:
        return
    before, old, new = saved[1], saved[1].settings, plan.settings
    for name in sorted(plan.affecting("training")):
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
        f"{flag(name)} from {old[name]} to {new[name]}" for name in plan.affecting("course") if old[name] != new[name]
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

"""A resumed run keeps the values that it had, where a new run of a later release would get others."""

from collections.abc import Mapping
from typing import Any

from recipes.files.memo import remembered
from recipes.spec.family import Family
from recipes.spec.faults import RecipeError
from recipes.stored.checkpoints import last_checkpoint

Implied = dict[str, tuple[Any, str]]  # by option, a value and the reason for it
KEPT: tuple[str, ...] = (
    "objective",
    "zero_snr",
    "flow_shift",
    "start_token",
    "family_markup",
    "pad_to_length",
    "lora_tokens",
    "added_tokens",
    "max_tiles",
)
# These too, unless they were given: then they are for the user to give again.
UNLESS_GIVEN: tuple[str, ...] = (
    "finetune",
    "freeze",
    "init_from",
    "guidance",
    "max_steps",
    "global_batch_size",
    "lr",
    "lr_schedule",
)
UNLESS_GIVEN += ("min_lr", "warmup_steps", "weight_decay", "adam_beta1", "adam_beta2", "adam_eps")
# The file of --init-adapter may have gone.
OF_AN_ADAPTER = ("lora_rank", "lora_alpha", "lora_targets", "lora_dropout", "lora_separate")


def kept_by(run: str, family: str) -> dict[str, Any]:
    """Those values of a run's last checkpoint. The rules name one that cannot be read."""
    try:
        plan = checkpoint.plan if (checkpoint := last_checkpoint(run)) else None
    except RecipeError:
        return {}
    if not plan or plan.family != family:
        return {}
    names = (*KEPT, *OF_AN_ADAPTER) if plan.saving.init_adapter else KEPT
    kept = {name: value for name, value in plan.settings.items() if name in names}
    return kept | {
        name: value for name, value in plan.settings.items() if name in UNLESS_GIVEN and not plan.was_given(name)
    }


def inherited(given: Mapping[str, Any], family: Family) -> Implied:
    run = given.get("resume")
    kept = remembered(("kept", run, family.name), lambda: kept_by(run, family.name)) if run else {}
    return {name: (value, "--resume") for name, value in kept.items()}

"""Where a run's weights come from, and when they are saved."""

import os
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from recipes.files.memo import remembered
from recipes.spec.faults import Findings
from recipes.spec.fixes import drop, use
from recipes.spec.options import as_typed, flag, option
from recipes.spec.rules import rule

if TYPE_CHECKING:
    from recipes.spec.plan import Plan
    from recipes.spec.settings import Settings

SAVE_OPTIONS = ("save_every", "save_minutes", "keep_last", "keep_best", "stop_after")
# What makes a run worth keeping. One with none of these is a measurement, and writes no checkpoint.
IMPLY_SAVE = (*SAVE_OPTIONS, "resume", "init_from", "data", "ema")
SAVE_MINUTES = 10.0  # between saves, where no flag says when to save
MOST_PAUSE = 0.02  # the share of a run that those saves may take; the interval grows to keep within it
ROTATED = 2  # of the checkpoints that --save-every did not ask for, so many of the newest stay


@dataclass(frozen=True)
class Saving:
    affects = "nothing"

    init_from: str | None = option(
        None,
        "fine-tune published weights: a folder of safetensors, an id, or a denoiser's single file",
        path=True,
        full_size=True,
        affects="model",
        inherited="unless given",
    )
    init_adapter: str | None = option(
        None, "go on training a LoRA adapter of peft's or diffusers': its folder or its file", path=True, full_size=True
    )
    init_vision: str | None = option(
        None,
        "take the vision tower from this model, where --init-from is a language model",
        path=True,
        full_size=True,
        offered=True,
        affects="model",
    )
    resume: str | None = option(
        None, "carry on from a run folder's last checkpoint, with its plan", path=True, full_size=True
    )
    allow_changes: bool = option(
        False, "resume although the data, or an option that bears on training, has changed", full_size=True
    )
    save: bool = option(
        False,
        "save a checkpoint at the end; on with --data, or with any other flag of this group",
        aliases=("-cps", "--checkpoint_save"),
    )
    save_every: int | None = option(None, "also save every N steps; those checkpoints stay")
    save_minutes: float | None = option(
        None,
        "also save when the last save is this old; 10 without --save-every",
        least=0.001,
        most=100_000,
        affects="method",
    )
    keep_last: int | None = option(None, "keep only the newest N checkpoints, and the best", affects="method")
    keep_best: bool = option(False, "also save, and keep, the step with the lowest validation loss")
    stop_after: int | None = option(
        None, "save and stop after this step, on the schedule of --max-steps", full_size=True
    )


def imply_saving(settings: "Settings") -> None:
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


@rule
def saving(plan: "Plan") -> Findings:
    """The options of checkpoints need --save, and their steps are within the run."""
    settings, last = plan.settings, plan.training.max_steps
    for name in filter(plan.was_given, SAVE_OPTIONS):
        if settings[name] and not plan.saving.save:
            yield f"{flag(name)} needs checkpoints, which --no-save turns off", drop("save", False)
        if name in ("save_every", "stop_after") and settings[name] > last:
            yield f"{as_typed(name, settings[name])} comes after --max-steps {last}", use(**{name: last}), "max_steps"


@rule
def init_vision(plan: "Plan") -> Findings:
    """A vision tower of its own goes with a language model, and leaves a projector that must be trained."""
    if plan.saving.init_vision and not plan.saving.init_from:
        yield "--init-vision needs a language model beside it", "drop --init-vision, or give --init-from", "init_from"
    if plan.saving.init_vision and "projector" in plan.tuning.freeze:
        yield "the projector starts from a seed under --init-vision, and is frozen", use(freeze=("vision", "language"))

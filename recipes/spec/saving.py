"""Where a run's weights come from, and when they are saved."""

from dataclasses import dataclass

from recipes.spec.options import option

SAVE_OPTIONS = ("save_every", "save_minutes", "keep_last", "keep_best", "stop_after")
# What makes a run worth keeping. One with none of these is a measurement, and writes no checkpoint.
IMPLY_SAVE = (*SAVE_OPTIONS, "resume", "init_from", "data", "ema")
SAVE_MINUTES = 10.0  # between saves, where no flag says when to save
MOST_PAUSE = 0.02  # the share of a run that those saves may take; the interval grows to keep within it
ROTATED = 2  # of the checkpoints that --save-every did not ask for, so many of the newest stay


@dataclass(frozen=True)
class Saving:
    init_from: str | None = option(
        None,
        "fine-tune published weights: a folder of safetensors, an id, or a denoiser's single file",
        path=True,
        full_size=True,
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
        None, "also save when the last save is this old; 10 without --save-every", least=0.001, most=100_000
    )
    keep_last: int | None = option(None, "keep only the newest N checkpoints, and the best")
    keep_best: bool = option(False, "also save, and keep, the step with the lowest validation loss")
    stop_after: int | None = option(
        None, "save and stop after this step, on the schedule of --max-steps", full_size=True
    )

"""Rules for the learning rate and fine-tuning."""

from recipes.checks.registry import rule, warning
from recipes.spec.faults import Findings
from recipes.spec.fixes import drop, use
from recipes.spec.options import as_typed, flag
from recipes.spec.plan import Plan


@rule
def schedule(plan: Plan) -> Findings:
    """The learning rate decays downwards, and warm-up ends before the run does."""
    optimizer, steps = plan.optimizer, plan.training.max_steps
    if optimizer.min_lr is not None and optimizer.min_lr > optimizer.lr:
        yield f"--min-lr {optimizer.min_lr:g} is above --lr {optimizer.lr:g}", use(min_lr=optimizer.lr / 10), "lr"
    if optimizer.min_lr is not None and optimizer.lr_schedule == "constant":
        yield "--min-lr has no effect on a constant rate", use(lr_schedule="cosine")
    if optimizer.warmup_steps >= steps:
        yield (
            f"--warmup-steps {optimizer.warmup_steps} outlasts --max-steps {steps}",
            use(warmup_steps=steps // 10),
            "max_steps",
        )


@rule
def freeze(plan: Plan) -> Findings:
    """Frozen towers exist, and every pipeline stage keeps something to train."""
    frozen, architecture = plan.tuning.freeze, plan.architecture
    if missing := [tower for tower in frozen if tower not in architecture.towers]:
        present = tuple(tower for tower in frozen if tower not in missing)
        yield f"{plan.model} has no {' or '.join(missing)} tower to freeze", use(freeze=present)
    elif set(frozen) == set(architecture.towers):
        yield f"{as_typed('freeze', frozen)} leaves nothing to train", use(freeze=())
    elif plan.tuning.finetune == "lora" and not any(w.adapted for w in architecture.groups if w.tower not in frozen):
        yield f"{as_typed('freeze', frozen)} leaves no tower for LoRA to adapt", use(finetune="full")
    elif plan.parallelism.pp > 1 and any(w.stage == "spread" and w.tower in frozen for w in architecture.groups):
        yield f"{as_typed('freeze', frozen)} leaves the later pipeline stages nothing to train", use(pp=1)


@warning
def seeded_weights(plan: Plan) -> Findings:
    """Fine-tuning has weights to start from."""
    if plan.tuning.finetune != "none" and not plan.saving.init_from:
        yield "fine-tuning starts from seeded weights, not from a trained model", "--init-from FOLDER_OR_ID"


@rule
def epochs(plan: Plan) -> Findings:
    """--epochs needs data that can be counted here, and stands in place of --max-steps."""
    if plan.training.epochs is None or plan.implied_by("max_steps"):
        return
    if plan.was_given("max_steps"):
        yield "--epochs and --max-steps both set the length of the run", drop("max_steps")
    else:
        yield (
            "--epochs needs --data that can be read and counted on this machine",
            "drop --epochs, and give --max-steps",
            "data",
        )


@rule
def validation(plan: Plan) -> Findings:
    """Validation has one source of samples beside --data, and comes within the run."""
    data, every, steps = plan.data, plan.training.val_every, plan.training.max_steps
    source = "--val-data" if data.val_data else "--val-fraction"
    if not data.is_validated:
        for name in filter(plan.settings.get, ("val_every", "keep_best")):
            yield (
                f"{flag(name)} has no effect without --val-data or --val-fraction",
                drop(name),
                "val_data",
                "val_fraction",
            )
    elif data.val_data and data.val_fraction:
        yield "--val-data and --val-fraction both choose the held-out samples", drop("val_fraction")
    elif not data.path:
        yield (
            f"{source} has no meaning for a run on synthetic batches",
            drop("val_data" if data.val_data else "val_fraction"),
            "data",
        )
    if every and every > steps:
        yield f"--val-every {every} comes after --max-steps {steps}", use(val_every=steps), "max_steps"

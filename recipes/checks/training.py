"""Rules for the learning rate and fine-tuning."""

from recipes.checks.registry import rule, warning
from recipes.resolving.course import BY_SIZE
from recipes.resolving.defaults import LENGTHS
from recipes.spec.data import Text
from recipes.spec.family import find_family
from recipes.spec.faults import Findings, plural
from recipes.spec.fixes import advice, drop, use
from recipes.spec.options import as_typed, flag
from recipes.spec.plan import Plan

FEW_STEPS = 20


@rule
def schedule(plan: Plan) -> Findings:
    """The learning rate decays downwards, and warm-up ends before the run does."""
    optimizer, steps = plan.optimizer, plan.training.max_steps
    if optimizer.min_lr > optimizer.lr:
        yield f"--min-lr {optimizer.min_lr:g} is above --lr {optimizer.lr:g}", use(min_lr=optimizer.lr / 10), "lr"
    if plan.was_given("min_lr") and optimizer.lr_schedule == "constant":
        yield "--min-lr has no effect on a constant rate", use(lr_schedule="cosine")
    if plan.was_given("warmup_steps") and optimizer.warmup_ratio is not None:
        yield "--warmup-steps and --warmup-ratio both set the warm-up", drop("warmup_ratio") | drop("warmup_steps")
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


def _starts_at_random(plan: Plan) -> bool:
    return plan.tuning.finetune != "none" and not (plan.saving.init_from or plan.saving.resume)


def _is_real(plan: Plan) -> bool:
    """Whether the run is meant to give a model, and is no benchmark or rehearsal."""
    return bool(plan.data.path) and not find_family(plan.family).preset(plan.model).is_twin


@rule
def trained_weights(plan: Plan) -> Findings:
    """Fine-tuning a full preset on --data starts from trained weights."""
    if _starts_at_random(plan) and _is_real(plan):
        resized = " at these sizes" if find_family(plan.family).preset(plan.model).published else ""
        yield (
            f"{plan.model}{resized} has no published weights to fine-tune",
            advice("give --init-from a folder or a Hugging Face id; or drop --finetune, to pretrain"),
            "init_from",
        )


@warning
def seeded_weights(plan: Plan) -> Findings:
    """A benchmark or a tiny model is fine-tuned from random weights."""
    if _starts_at_random(plan) and not _is_real(plan):
        yield (
            "fine-tuning starts from randomly initialized weights, not from a trained model",
            "--init-from FOLDER_OR_ID",
        )


@rule
def length(plan: Plan) -> Findings:
    """One of --max-steps, --epochs and --max-tokens sets the length. The last two need something to count."""
    given = [name for name in LENGTHS if plan.was_given(name)]
    if len(given) > 1:
        yield f"{' and '.join(map(flag, given))} both set the length of the run", drop(given[0])
    elif plan.training.max_tokens and not isinstance(plan.data, Text):
        yield f"--max-tokens is for language models, and {plan.model} is none", drop("max_tokens")
    elif given and given != ["max_steps"] and not plan.implied_by("max_steps"):
        yield (
            f"{flag(given[0])} needs --data that can be read and counted",
            f"drop {flag(given[0])}, and give --max-steps",
            "data",
        )


@warning
def few_steps(plan: Plan) -> Findings:
    """The data is enough for 20 steps at the smallest batch that the layout takes."""
    if plan.implied_by("max_steps") == BY_SIZE and (steps := plan.training.max_steps) < FEW_STEPS:
        message = f"--data makes only {plural(steps, 'step')} at a global batch of {plan.batch.global_batch_size}"
        yield message, "fewer GPUs, for a smaller batch; or more --epochs"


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

"""Rules that depend on whether a preset is a tiny model."""

from recipes.resolving.course import BY_SIZE
from recipes.spec.family import find_family
from recipes.spec.faults import Findings, plural
from recipes.spec.fixes import advice, use
from recipes.spec.plan import Plan
from recipes.spec.rules import rule, warning

MOST_CPU_RANKS, MOST_CPU_PARAMETERS = 32, 300_000_000


@rule
def cpu_ranks(plan: Plan) -> Findings:
    """CPU ranks train only models of up to 300 million parameters, on at most 32 ranks."""
    if not plan.hardware.is_cpu:
        return
    preset = find_family(plan.family).preset(plan.model)
    if plan.architecture.parameters > MOST_CPU_PARAMETERS:
        yield (
            f"{plan.model} has {plan.architecture.parameters:,} parameters, too many for --gpu cpu",
            use(model=preset.twin) | use(gpu=None, rehearse=True) if preset.twin else use(gpu="h100"),
        )
    elif plan.hardware.num_gpus > MOST_CPU_RANKS:
        yield (
            f"{plan.hardware.num_gpus:,} CPU ranks are more than the limit of {MOST_CPU_RANKS}",
            use(num_gpus=2) | "name a GPU with --gpu",
        )


FEW_STEPS = 20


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


@warning
def few_steps(plan: Plan) -> Findings:
    """The data is enough for 20 steps at the smallest batch that the layout takes."""
    if plan.implied_by("max_steps") == BY_SIZE and (steps := plan.training.max_steps) < FEW_STEPS:
        message = f"--data makes only {plural(steps, 'step')} at a global batch of {plan.batch.global_batch_size}"
        yield message, "fewer GPUs, for a smaller batch; or more --epochs"

"""The optimizer and the schedule of its learning rate."""

from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING

from recipes.spec.faults import Findings
from recipes.spec.features.tuning import trains_only_the_projector
from recipes.spec.fixes import drop, use
from recipes.spec.options import option
from recipes.spec.rules import rule

if TYPE_CHECKING:
    from recipes.spec.plan import Plan
    from recipes.spec.settings import Settings

WSD_DECAY = 0.1  # the share of a run in which the rate falls

PROJECTOR_LR = 1e-3
DPO_LR, DPO_LORA_LR = 5e-7, 5e-6
LORA_LR = 1e-4  # adapters start at zero, and need about ten times the rate of a full fine-tuning


@dataclass(frozen=True)
class Optimizer:
    kind: str = option(
        "adamw",
        "AdamW; AdamW with 8-bit moments; or Muon for the matrices of the blocks and AdamW for the rest",
        name="optimizer",
        choices=("adamw", "adamw8bit", "muon"),
        synonyms={"adamw_8bit": "adamw8bit", "adamw_bnb_8bit": "adamw8bit", "adamw_torch": "adamw"},
        affects="model",
    )
    lr: float = option(1e-4, "the peak learning rate", least=0, most=1000, affects="course", inherited="unless given")
    lr_schedule: str = option(
        "constant",
        "how the rate falls after warm-up; wsd holds it, and falls in the last tenth; cosine with --min-lr",
        choices=("constant", "cosine", "linear", "wsd"),
        synonyms={"warmup_stable_decay": "wsd", "constant_with_warmup": "constant"},
        affects="course",
        inherited="unless given",
    )
    min_lr: float = option(
        0.0, "the floor at which the rate's decay ends", least=0, most=1000, affects="course", inherited="unless given"
    )
    warmup_steps: int = option(0, "steps of linear warm-up", least=0, affects="course", inherited="unless given")
    warmup_ratio: float | None = option(
        None, "the warm-up's share of the run; sets --warmup-steps", least=0, most=0.9, affects="nothing"
    )
    weight_decay: float = option(0.0, "decoupled weight decay", least=0, most=1000, inherited="unless given")
    adam_beta1: float = option(
        0.9, "decay of AdamW's mean of gradients", least=0, most=0.999999, affects="course", inherited="unless given"
    )
    adam_beta2: float = option(
        0.999, "decay of AdamW's mean of squares", least=0, most=0.999999, affects="course", inherited="unless given"
    )
    adam_eps: float = option(
        1e-8, "added to AdamW's denominator", least=1e-30, most=1, affects="course", inherited="unless given"
    )
    clip_grad: float = option(1.0, "largest gradient norm; 0 turns clipping off", least=0)
    ema: float | None = option(
        None,
        "keep a moving average of the trained weights, with this decay, for export",
        least=0.01,
        most=0.999999,
        affects="model",
    )


def imply_learning(settings: "Settings") -> None:
    if not settings.is_tiny and "lr" not in settings.found:
        if trains_only_the_projector(settings["freeze"]):
            settings.imply("lr", PROJECTOR_LR, "LLaVA's first stage")
        elif settings.get("objective") == "dpo":
            settings.imply("lr", DPO_LORA_LR if settings["finetune"] == "lora" else DPO_LR, "Zephyr's DPO recipe")
        elif settings["finetune"] == "lora":
            settings.imply("lr", LORA_LR, "--finetune lora")
    if "min_lr" in settings.given and settings["lr_schedule"] == "constant":
        settings.imply("lr_schedule", "cosine", "--min-lr")
    if (ratio := settings["warmup_ratio"]) is not None:
        steps = settings["max_steps"]
        settings.imply("warmup_steps", min(ceil(round(ratio * steps, 6)), steps - 1), "--warmup-ratio")
    is_tuned = settings["finetune"] != "none" and (settings["data"] or not settings.is_tiny)
    if is_tuned and getattr(settings.architecture, "guidance", False) and "guidance" not in settings.found:
        settings.imply("guidance", 1.0, "fine-tuning")


@rule
def schedule(plan: "Plan") -> Findings:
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
def ema(plan: "Plan") -> Findings:
    """The moving average is kept for a checkpoint."""
    if plan.optimizer.ema and not plan.saving.save:
        yield "--ema has no effect on a run that saves no checkpoint", use(save=True), "save"

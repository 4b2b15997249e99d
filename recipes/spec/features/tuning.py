"""Fine-tuning: frozen towers, LoRA, and quantized frozen weights."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from recipes.spec.faults import Findings
from recipes.spec.fixes import drop, use
from recipes.spec.options import as_typed, flag, option
from recipes.spec.rules import round_up, rule

if TYPE_CHECKING:
    from recipes.spec.plan import Plan
    from recipes.spec.settings import Settings


@dataclass(frozen=True)
class Tuning:
    finetune: str = option(
        "none",
        "fine-tune all weights, or LoRA adapters",
        choices=("none", "full", "lora"),
        aliases=("-f", "--finetuning"),
        synonyms={"sft": "full"},
        affects="model",
        inherited="unless given",
    )
    freeze: tuple[str, ...] = option(
        (),
        "towers that are not trained, or none",
        choices=("vision", "projector", "language"),
        affects="model",
        inherited="unless given",
    )
    lora_rank: int = option(16, "rank of the LoRA adapters", most=4096, affects="model", inherited="with an adapter")
    lora_alpha: float = option(
        32.0, "LoRA's scale is alpha over rank", least=0.001, most=100_000, affects="model", inherited="with an adapter"
    )
    lora_targets: tuple[str, ...] = option(
        (),
        "the layers that get adapters; all when unset",
        choices=("attention", "mlp", "modulation"),
        affects="model",
        inherited="with an adapter",
    )
    lora_dropout: float = option(
        0.0, "the share of an adapter's inputs that training drops", least=0, most=0.9, inherited="with an adapter"
    )
    lora_separate: bool = option(
        False,
        "give q, k and v, and an MLP's gate, adapters of their own, as peft does",
        affects="model",
        inherited="with an adapter",
    )
    lora_split_output: bool = option(
        False,
        "give each half of a single block's output layer its own adapter, which doubles the rank of the export",
        offered=True,
        affects="model",
        inherited="always",
    )
    lora_tokens: tuple[str, ...] = option(
        (),
        "the ids of tokens whose embeddings LoRA trains too, or none; when unset, the chat marks that the model lacks",
        separator=",",
        affects="model",
        inherited="always",
    )

    quantize: str | None = option(
        None,
        "store the frozen weights of the blocks in 4 or 8 bits, under LoRA",
        choices=("nf4", "fp8", "int8"),
        synonyms={"4bit": "nf4", "8bit": "int8", "float8": "fp8"},
        affects="model",
    )

    @property
    def token_ids(self) -> list[int]:
        return sorted({int(each) for each in self.lora_tokens if each.isdecimal() and len(each) < 10})


def trains_only_the_projector(freeze: tuple[str, ...]) -> bool:
    return set(freeze) == {"vision", "language"}


def imply_frozen_towers(settings: "Settings") -> None:
    if "freeze" not in settings.given:
        settings["freeze"] = tuple(tower for tower in settings["freeze"] if tower in settings.architecture.towers)
    # Servers such as vLLM refuse an adapter with whole layers in it, and a published projector needs no training.
    is_published = (
        settings["init_from"] and not settings.get("init_vision") and "projector" in settings.architecture.towers
    )
    if settings["finetune"] == "lora" and is_published and "freeze" not in settings.found and not settings["resume"]:
        settings.imply("freeze", (*settings["freeze"], "projector"), "LoRA on published weights")


@rule
def freeze(plan: "Plan") -> Findings:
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


@rule
def lora(plan: "Plan") -> Findings:
    """LoRA's options need LoRA, TP divides its rank, and the model has each of its targets."""
    tuning, tp = plan.tuning, plan.parallelism.tp
    if tuning.finetune != "lora":
        for name in filter(
            plan.was_given, [*(name for name in vars(tuning) if name.startswith("lora_")), "init_adapter"]
        ):
            yield f"{flag(name)} has no effect without LoRA", use(finetune="lora"), "finetune"
        return
    if tuning.lora_rank % tp:
        yield (
            f"--tp {tp} does not divide --lora-rank {tuning.lora_rank}",
            use(lora_rank=round_up(tuning.lora_rank, tp)),
            "tp",
            "lora_rank",
        )
    if plan.was_given("lora_targets") and not tuning.lora_targets:
        yield "--lora-targets none leaves nothing to adapt", drop("lora_targets")
    groups = [group for group in plan.architecture.groups if group.tower not in tuning.freeze]
    for target in tuning.lora_targets:
        if not any(group.adapted.of((target,)) for group in groups):
            yield f"{plan.model} has no {target} layers for LoRA to adapt", drop("lora_targets")
    if tuning.lora_separate and not any(group.separate.of(tuning.lora_targets) for group in groups):
        yield f"--lora-separate divides none of the layers of {plan.model} that LoRA adapts here", drop("lora_separate")
    for target, reason in plan.architecture.needed_targets.items():
        if tuning.lora_targets and target not in tuning.lora_targets:
            yield f"{plan.model} needs adapters for its {target}: {reason}", drop("lora_targets")
    if tuning.lora_tokens and [each.lower() for each in tuning.lora_tokens] != ["none"]:
        words = getattr(plan.architecture, "vocabulary", 0)
        if not words or "language" in tuning.freeze or not plan.saving.init_from:
            yield "--lora-tokens needs a language model from --init-from that is not frozen", drop("lora_tokens")
        elif len(tuning.token_ids) < len(tuning.lora_tokens) or tuning.token_ids[-1] >= words:
            yield f"--lora-tokens takes different token ids from 0 to {words - 1:,}", drop("lora_tokens")
    if plan.saving.init_adapter and not plan.saving.init_from:
        yield "--init-adapter needs the model that it was trained on", "--init-from FOLDER_OR_ID", "init_from"


@rule
def quantize(plan: "Plan") -> Findings:
    """Quantized weights are frozen, so they need LoRA. They run in torch's layers, and without TP."""
    if not plan.tuning.quantize:
        if plan.settings.get("quantize_encoders"):
            yield (
                "--quantize-encoders takes its format from --quantize",
                use(quantize="nf4") | drop("quantize_encoders"),
            )
    elif plan.settings.get("quantize_encoders") and not (plan.data.path or plan.records.sample_prompt):
        yield "--quantize-encoders has no effect on synthetic batches", drop("quantize_encoders"), "data"
    elif plan.tuning.finetune != "lora":
        yield "--quantize needs LoRA, since quantized weights cannot be trained", use(finetune="lora"), "finetune"
    elif max(plan.parallelism.tp, plan.parallelism.etp) > 1:
        name = "tp" if plan.parallelism.tp > 1 else "etp"
        yield f"--quantize cannot run with {as_typed(name, plan.settings[name])}", use(**{name: 1}), name
    elif plan.kernels.library == "te":
        yield "--quantize cannot run in Transformer Engine's layers", drop("quantize"), "kernels", "precision"

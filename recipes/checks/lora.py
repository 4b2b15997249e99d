"""Rules for LoRA, and for the adapter that it starts from."""

import contextlib
import re
from typing import TYPE_CHECKING

from recipes.checks.registry import rule, rule_for
from recipes.spec.faults import Findings, some
from recipes.spec.fixes import drop
from recipes.spec.options import as_typed, flag
from recipes.spec.plan import Plan
from recipes.stored.weights import WeightsError

if TYPE_CHECKING:
    from recipes.stored.adapters import Adapter

OPTIONS = ("lora_rank", "lora_alpha", "lora_targets", "lora_dropout", "lora_separate", "lora_tokens", "init_adapter")


@rule
def lora(plan: Plan) -> Findings:
    """LoRA's options need LoRA, TP divides its rank, and the model has each of its targets."""
    tuning, tp = plan.tuning, plan.parallelism.tp
    if tuning.finetune != "lora":
        for name in filter(plan.was_given, OPTIONS):
            yield f"{flag(name)} has no effect without LoRA", "--finetune lora", "finetune"
        return
    if tuning.lora_rank % tp:
        yield (
            f"--tp {tp} does not divide --lora-rank {tuning.lora_rank}",
            f"--lora-rank {-(-tuning.lora_rank // tp) * tp}",
            "tp",
            "lora_rank",
        )
    if plan.was_given("lora_targets") and not tuning.lora_targets:
        yield "--lora-targets none leaves nothing to adapt", "drop --lora-targets"
    groups = [group for group in plan.architecture.groups if group.tower not in tuning.freeze]
    for target in tuning.lora_targets:
        if not any(group.adapted.of((target,)) for group in groups):
            yield f"{plan.model} has no {target} layers for LoRA to adapt", "drop --lora-targets"
    if tuning.lora_separate and not any(group.separate.of(tuning.lora_targets) for group in groups):
        yield f"--lora-separate divides none of the layers of {plan.model} that LoRA adapts here", drop("lora_separate")
    for target, reason in plan.architecture.needed_targets.items():
        if tuning.lora_targets and target not in tuning.lora_targets:
            yield f"{plan.model} needs adapters for its {target}: {reason}", "drop --lora-targets"
    if tuning.lora_tokens and [each.lower() for each in tuning.lora_tokens] != ["none"]:
        words = getattr(plan.architecture, "vocabulary", 0)
        if not words or "language" in tuning.freeze or not plan.saving.init_from:
            yield "--lora-tokens needs a language model from --init-from that is not frozen", drop("lora_tokens")
        elif len(tuning.token_ids) < len(tuning.lora_tokens) or tuning.token_ids[-1] >= words:
            yield f"--lora-tokens takes different token ids from 0 to {words - 1:,}", drop("lora_tokens")
    if plan.saving.init_adapter and not plan.saving.init_from:
        yield "--init-adapter needs the model that it was trained on", "--init-from FOLDER_OR_ID", "init_from"


@rule_for(object, reads_files=True)
def init_adapter(plan: Plan) -> Findings:
    """The adapter is plain LoRA, each tensor has a place among those that are trained, and the rank holds it."""
    if not plan.saving.init_adapter or plan.saving.resume or plan.tuning.finetune != "lora":
        return
    from recipes.stored.adapters import Adapter

    try:
        adapter = Adapter(plan.saving.init_adapter)
    except WeightsError as error:
        yield str(error), "name an adapter that peft, diffusers or `megarecipes export` wrote"
        return
    model, tuning = plan.architecture, plan.tuning
    placeless = [name for name in adapter.layers if not model.parts_of(name)]
    placeless += [name for name in adapter.whole if model.tower_of(name) != "projector"]
    if placeless := placeless or _of_another_model(plan, adapter):
        message = f"{plan.model} has no place for the adapter's {some(placeless, most=3)}"
        yield message, "check that it is for this model; if so, merge it, and give the result to --init-from"
        return
    towers = {model.tower_of(name) for name in (*adapter.layers, *adapter.whole)}
    if frozen := sorted(towers.intersection(tuning.freeze)):
        rest = tuple(tower for tower in tuning.freeze if tower not in frozen)
        yield f"the adapter changes the {frozen[0]} tower, which is frozen", as_typed("freeze", rest)
    targets = {part.target for name in adapter.layers for part in model.parts_of(name)}
    if tuning.lora_targets and (left := sorted(targets.difference(tuning.lora_targets))):
        yield f"--lora-targets leaves out the adapter's {left[0]} layers", "drop --lora-targets"
    if any(token not in tuning.token_ids for ids in adapter.token_ids.values() for token in ids):
        yield "--lora-tokens leaves out tokens that the adapter has trained", "drop --lora-tokens"
    if (rank := adapter.rank_in(model, tuning.lora_separate)) > tuning.lora_rank:
        why = "" if tuning.lora_separate else " where layers such as q, k and v are one"
        yield f"the adapter needs rank {rank}{why}, and --lora-rank is {tuning.lora_rank}", "drop --lora-rank"


def _of_another_model(plan: Plan, adapter: "Adapter") -> list[str]:
    """The adapter's layers that the weights of --init-from lack, if those are at hand under the library's names."""
    from recipes.stored.published import source_of

    with contextlib.suppress(WeightsError):
        if (source := source_of(plan, fetches=False)) and not (source.is_single_file or source.published.is_own_class):
            shapes = {(_from_block(name), each.entry.shape) for name, each in source.tensors().items()}
            wanted = {name: (_from_block(f"{name}.weight"), adapter.shape(name)) for name in adapter.layers}
            return [name for name, shape in wanted.items() if shape not in shapes]
    return []


def _from_block(name: str) -> str:
    """A name from its block's number on. What comes before differs between releases of transformers."""
    return re.sub(r"^\D*", "", name)

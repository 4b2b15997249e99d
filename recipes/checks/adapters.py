"""The rule for the adapter that LoRA starts from."""

import contextlib
import re
from typing import TYPE_CHECKING

from recipes.models.denoiser import TEXT_ENCODER
from recipes.spec.faults import Findings, some
from recipes.spec.fixes import drop, use
from recipes.spec.plan import Plan
from recipes.spec.rules import rule_for
from recipes.stored.weights import WeightsError

if TYPE_CHECKING:
    from recipes.stored.adapters import Adapter


@rule_for(object, reads_files=True)
def init_adapter(plan: Plan) -> Findings:
    """The adapter is plain LoRA, each tensor has a place among those that are trained, and the rank holds it."""
    if not plan.saving.init_adapter or plan.saving.resume or plan.tuning.finetune != "lora":
        return
    from recipes.stored.adapters import adapters_at

    try:
        adapters = adapters_at(plan.saving.init_adapter, plan.architecture)
    except WeightsError as error:
        yield str(error), "name an adapter of this model, in a safetensors file"
        return
    yield from next(filter(None, (list(_misfits(plan, each)) for each in adapters.values())), [])


def _misfits(plan: Plan, adapter: "Adapter") -> Findings:
    model, tuning = plan.architecture, plan.tuning
    placeless = [name for name in adapter.layers if not model.parts_of(name)]
    placeless += [name for name in adapter.whole if model.tower_of(name) != "projector"]
    if placeless := placeless or _of_another_model(plan, adapter):
        message = f"{plan.model} has no place for the adapter's {some(placeless, most=3)}"
        yield message, "check that it is for this model; if so, merge it, and give the result to --init-from"
        return
    towers = {model.tower_of(name) for name in (*adapter.layers, *adapter.whole)}
    if not towers <= set(model.towers):
        yield "the adapter changes the text encoders too", use(train_text_encoder=True)
    if frozen := sorted(towers.intersection(tuning.freeze)):
        rest = tuple(tower for tower in tuning.freeze if tower not in frozen)
        yield f"the adapter changes the {frozen[0]} tower, which is frozen", use(freeze=rest)
    targets = {part.target for name in adapter.layers for part in model.parts_of(name)}
    if tuning.lora_targets and (left := sorted(targets.difference(tuning.lora_targets))):
        yield f"--lora-targets leaves out the adapter's {left[0]} layers", drop("lora_targets")
    if any(token not in tuning.token_ids for ids in adapter.token_ids.values() for token in ids):
        yield "--lora-tokens leaves out tokens that the adapter has trained", drop("lora_tokens")
    if (rank := adapter.rank_in(model, tuning.lora_separate)) > tuning.lora_rank:
        why = "" if tuning.lora_separate else " where layers such as q, k and v are one"
        yield f"the adapter needs rank {rank}{why}, and --lora-rank is {tuning.lora_rank}", drop("lora_rank")


def _of_another_model(plan: Plan, adapter: "Adapter") -> list[str]:
    """The adapter's layers that the weights of --init-from lack, if those are at hand under the library's names."""
    from recipes.stored.published import source_of

    with contextlib.suppress(WeightsError):
        if (source := source_of(plan, fetches=False)) and not (source.is_single_file or source.published.is_own_class):
            shapes = {(_from_block(name), each.entry.shape) for name, each in source.tensors().items()}
            own = (name for name in adapter.layers if not name.startswith(TEXT_ENCODER))
            wanted = {name: (_from_block(f"{name}.weight"), adapter.shape(name)) for name in own}
            return [name for name, shape in wanted.items() if shape not in shapes]
    return []


def _from_block(name: str) -> str:
    """A name from its block's number on. What comes before differs between releases of transformers."""
    return re.sub(r"^\D*", "", name)

"""The options that follow from the adapter that a run starts from."""

from statistics import mode

from recipes.models.denoiser import TEXT_TOWER
from recipes.spec.plan import Plan
from recipes.spec.settings import Implied
from recipes.stored.adapters import adapters_at
from recipes.stored.weights import WeightsError


def implied_by_adapter(plan: Plan) -> Implied:
    try:
        adapters = list(adapters_at(str(plan.saving.init_adapter), plan.architecture).values())
    except WeightsError:
        return {}  # a rule says so
    adapter, architecture, tp = adapters[0], plan.architecture, plan.parallelism.tp
    present = {part.target for each in adapters for name in each.layers for part in architecture.parts_of(name)}
    ranks = {separate: max(each.rank_in(architecture, separate) for each in adapters) for separate in (False, True)}
    separate = plan.tuning.lora_separate if plan.was_given("lora_separate") else ranks[True] < ranks[False]
    rank = plan.tuning.lora_rank if plan.was_given("lora_rank") else -(-ranks[separate] // tp) * tp
    found = {
        "lora_rank": rank,
        "lora_alpha": float(rank * mode(layer.scale for layer in adapter.layers.values())) or 1.0,
        "lora_targets": tuple(target for target in architecture.adaptable if target in present),
        "lora_separate": separate,
    }
    if tokens := sorted({token for ids in adapter.token_ids.values() for token in ids}):
        found["lora_tokens"] = tuple(map(str, tokens))
    if any(architecture.tower_of(name) == TEXT_TOWER for name in adapter.layers):
        found["train_text_encoder"] = True
    if adapter.whole:
        found["freeze"] = tuple(tower for tower in plan.tuning.freeze if tower != "projector")
    if type(dropout := adapter.config.get("lora_dropout")) is float and 0 < dropout < 1:
        found["lora_dropout"] = dropout
    return {name: (value, "--init-adapter") for name, value in found.items()}

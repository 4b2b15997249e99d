"""The options that follow from the adapter that a run starts from."""

from recipes.resolving.earlier import Implied
from recipes.spec.plan import Plan
from recipes.stored.adapters import Adapter
from recipes.stored.weights import WeightsError


def implied_by_adapter(plan: Plan) -> Implied:
    try:
        adapter, architecture = Adapter(str(plan.saving.init_adapter)), plan.architecture
    except WeightsError:
        return {}  # a rule says so
    tp, present = plan.parallelism.tp, {part.target for name in adapter.layers for part in architecture.parts_of(name)}
    rank = plan.tuning.lora_rank if plan.was_given("lora_rank") else -(-adapter.rank_in(architecture) // tp) * tp
    found = {
        "lora_rank": rank,
        "lora_alpha": float(rank * next(iter(adapter.layers.values())).scale) or 1.0,
        "lora_targets": tuple(target for target in architecture.adaptable if target in present),
    }
    if type(dropout := adapter.config.get("lora_dropout")) is float and 0 < dropout < 1:
        found["lora_dropout"] = dropout
    return {name: (value, "--init-adapter") for name, value in found.items()}

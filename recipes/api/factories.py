"""The bodies of every family's `pretrain_recipe` and `finetune_recipe`."""

from collections.abc import Mapping
from typing import Any

from recipes.api.recipe import Recipe
from recipes.estimate.sizer import sized
from recipes.resolving.defaults import resolve
from recipes.spec.family import Family
from recipes.spec.faults import RecipeError, refusal
from recipes.spec.options import accept
from recipes.spec.parts import AUTO
from recipes.spec.plan import A, D


def pretraining(family: Family[A, D], model: str | None, options: Mapping[str, Any]) -> Recipe[A, D]:
    if options.get("finetune") not in (None, "none"):
        raise refusal("finetune", "pretrain_recipe does not fine-tune", "call finetune_recipe")
    return make_recipe(family, model, options)


def finetuning(family: Family[A, D], model: str | None, options: Mapping[str, Any]) -> Recipe[A, D]:
    if options.get("finetune") == "none":
        raise refusal("finetune", "finetune_recipe always fine-tunes", "call pretrain_recipe")
    return make_recipe(family, model, {**options, "finetune": options.get("finetune") or "full"})


def make_recipe(family: Family[A, D], model: str | None, options: Mapping[str, Any]) -> Recipe[A, D]:
    """Resolve a preset with these options.

    Raises RecipeError for unknown names and impossible values. Faults between values are left to `check`.
    """
    given, faults = accept(family.options, options, family.name)
    try:
        preset = family.presets[0] if model is None else family.preset(model)
    except RecipeError as error:
        faults[:0] = error.faults
    if faults:
        raise RecipeError(faults)
    recipe = Recipe.of(resolve(family, preset, given))
    return sized(recipe) if given.get("micro_batch_size") == AUTO else recipe

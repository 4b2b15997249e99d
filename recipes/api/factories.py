"""The bodies of every family's `pretrain_recipe` and `finetune_recipe`."""

from collections.abc import Mapping
from typing import Any

from recipes.api.recipe import Recipe
from recipes.api.requests import plan_for
from recipes.spec.family import Family
from recipes.spec.faults import refusal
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
    return Recipe.of(plan_for(family, model, options))

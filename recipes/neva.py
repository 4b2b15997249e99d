"""The presets and factories of NeVA, NeMo's LLaVA."""

from typing import Unpack

from recipes.api.factories import finetuning, pretraining
from recipes.api.keywords import ConversationsKeywords
from recipes.api.recipe import Recipe
from recipes.models.neva import Neva
from recipes.models.neva import presets as neva
from recipes.spec.data import Conversations
from recipes.spec.family import Family

FAMILY = Family[Neva, Conversations](
    name="neva",
    summary="NeVA (LLaVA) vision-language models",
    data=Conversations,
    presets=neva.PRESETS,
    finetune_defaults={"lr": 2e-5, "freeze": ("vision",)},  # LLaVA's visual instruction tuning
)


def pretrain_recipe(model: str | None = None, **options: Unpack[ConversationsKeywords]) -> Recipe[Neva, Conversations]:
    """A recipe for a preset. The keywords are the command line's flags, with underscores."""
    return pretraining(FAMILY, model, options)


def finetune_recipe(model: str | None = None, **options: Unpack[ConversationsKeywords]) -> Recipe[Neva, Conversations]:
    """As `pretrain_recipe`, for full fine-tuning or, with `finetune="lora"`, for LoRA."""
    return finetuning(FAMILY, model, options)

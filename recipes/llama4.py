"""The presets and factories of Llama 4, with images or on text alone."""

from typing import Unpack

from recipes.api.factories import finetuning, pretraining
from recipes.api.keywords import TextOrConversationsKeywords
from recipes.api.recipe import Recipe
from recipes.models.llama4 import Llama4
from recipes.models.llama4 import presets as llama4
from recipes.spec.data import TextOrConversations
from recipes.spec.family import Family

FAMILY = Family[Llama4, TextOrConversations](
    name="llama4",
    summary="Llama 4 mixtures of experts, with images or text only",
    data=TextOrConversations,
    presets=llama4.PRESETS,
    finetune_defaults={"lr": 2e-5, "freeze": ("vision",)},
)


def pretrain_recipe(
    model: str | None = None, **options: Unpack[TextOrConversationsKeywords]
) -> Recipe[Llama4, TextOrConversations]:
    """A recipe for a preset. The keywords are the command line's flags, with underscores."""
    return pretraining(FAMILY, model, options)


def finetune_recipe(
    model: str | None = None, **options: Unpack[TextOrConversationsKeywords]
) -> Recipe[Llama4, TextOrConversations]:
    """As `pretrain_recipe`, for full fine-tuning or, with `finetune="lora"`, for LoRA."""
    return finetuning(FAMILY, model, options)

"""Language models: Llama 3, SmolLM2 and Qwen3 in Megatron's layers, and any of transformers."""

from typing import Any, Unpack

from recipes.api.factories import finetuning, pretraining
from recipes.api.keywords import TextKeywords
from recipes.api.recipe import Recipe
from recipes.models.hf_text import presets as hf_text
from recipes.models.llama3 import Llama3
from recipes.models.llama3 import presets as llama3
from recipes.models.qwen3 import presets as qwen3
from recipes.spec.data import Text
from recipes.spec.family import Family

FAMILY = Family[Any, Text](
    name="llm",
    summary="Llama 3, Qwen3, and any causal language model of transformers",
    data=Text,
    presets=(*llama3.PRESETS, *qwen3.PRESETS),
    finetune_defaults={"lr": 2e-5},
    open_presets=hf_text.PRESETS,
)


def pretrain_recipe(model: str | None = None, **options: Unpack[TextKeywords]) -> Recipe[Llama3, Text]:
    """A recipe for a preset. The keywords are the command line's flags, with underscores."""
    return pretraining(FAMILY, model, options)


def finetune_recipe(model: str | None = None, **options: Unpack[TextKeywords]) -> Recipe[Llama3, Text]:
    """As `pretrain_recipe`, for full fine-tuning or, with `finetune="lora"`, for LoRA."""
    return finetuning(FAMILY, model, options)

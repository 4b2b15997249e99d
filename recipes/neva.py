"""The presets and factories of NeVA, NeMo's LLaVA."""

from typing import Unpack

from recipes.api.factories import finetuning, pretraining
from recipes.api.keywords import ConversationsKeywords
from recipes.api.recipe import Recipe
from recipes.models.llama3 import LLAMA3_8B, TINY, TINY_VOCABULARY, TOKENIZER, VOCABULARY
from recipes.models.neva import Neva
from recipes.models.transformer import Stack
from recipes.spec.data import Conversations
from recipes.spec.family import Family, Preset, twin_preset


def clip(layers: int, hidden: int, heads: int) -> Stack:
    return Stack(layers, hidden, 4 * hidden, heads, heads, gated=False, bias=True, layer_norm=True)


FAMILY = Family[Neva, Conversations](
    name="neva",
    summary="NeVA (LLaVA) vision-language models",
    data=Conversations,
    presets=(
        Preset(
            "neva-llama3-8b",
            "CLIP ViT-L/14 at 336 px, and Llama 3 8B",
            # LLaVA reads CLIP's second to last layer, so the 24th is not built.
            Neva(LLAMA3_8B, VOCABULARY, clip(23, 1024, 16)),
            {"tokenizer": TOKENIZER, "global_batch_size": 128, "cp": 2, "overlap_param_gather": True},
            twin="tiny",
        ),
        twin_preset(
            "tiny",
            "two CLIP blocks and four Llama blocks",
            Neva(TINY, TINY_VOCABULARY, clip(2, 32, 2), image_size=56),
            seq_length=128,
        ),
    ),
    finetune_defaults={"lr": 2e-5, "freeze": ("vision",)},  # LLaVA's visual instruction tuning
)


def pretrain_recipe(model: str | None = None, **options: Unpack[ConversationsKeywords]) -> Recipe[Neva, Conversations]:
    """A recipe for a preset. The keywords are the command line's flags, with underscores."""
    return pretraining(FAMILY, model, options)


def finetune_recipe(model: str | None = None, **options: Unpack[ConversationsKeywords]) -> Recipe[Neva, Conversations]:
    """As `pretrain_recipe`, for full fine-tuning or, with `finetune="lora"`, for LoRA."""
    return finetuning(FAMILY, model, options)

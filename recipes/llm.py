"""The presets and factories of language models: Llama 3 and SmolLM2 in Megatron's layers, and any of transformers."""

from typing import Any, Unpack

from recipes.api.factories import finetuning, pretraining
from recipes.api.keywords import TextKeywords
from recipes.api.recipe import Recipe
from recipes.models.hf import HuggingFace
from recipes.models.llama3 import LLAMA3_8B, LLAMA3_70B, TINY, TINY_VOCABULARY, TOKENIZER, VOCABULARY, Llama3, SmolLM2
from recipes.models.transformer import Stack
from recipes.spec.data import Text
from recipes.spec.family import Family, Preset, twin_preset

SHARED = {
    "tokenizer": TOKENIZER,
    "global_batch_size": 128,
    "lr": 3e-4,
    "weight_decay": 0.1,
    "overlap_param_gather": True,
}

FAMILY = Family[Any, Text](
    name="llm",
    summary="Llama 3, and any causal language model of transformers",
    data=Text,
    presets=(
        Preset(
            "llama3-8b",
            "Llama 3 8B",
            Llama3(LLAMA3_8B, VOCABULARY),
            SHARED | {"cp": 2},
            twin="tiny",
            published=TOKENIZER,
        ),
        Preset(
            "llama3-70b",
            "Llama 3 70B",
            Llama3(LLAMA3_70B, VOCABULARY),
            SHARED | {"num_gpus": 64, "tp": 4, "pp": 4, "cp": 2, "vp": 10},  # NVIDIA's VP of 5 leaves little room
            twin="tiny",
            published="meta-llama/Meta-Llama-3-70B",
        ),
        Preset(
            "smollm2-135m",
            "SmolLM2 135M, a Llama with tied embeddings that CPU ranks can fine-tune",
            SmolLM2(Stack(layers=30, hidden=576, ffn=1536, heads=9, kv_groups=3), 49_152),
            SHARED | {"tokenizer": "HuggingFaceTB/SmolLM2-135M", "seq_length": 2048},
            twin="tiny-tied",
            published="HuggingFaceTB/SmolLM2-135M",
        ),
        twin_preset("tiny", "four blocks, with grouped queries", Llama3(TINY, TINY_VOCABULARY), seq_length=128),
        twin_preset("tiny-tied", "the same, with tied embeddings", SmolLM2(TINY, TINY_VOCABULARY), seq_length=128),
    ),
    finetune_defaults={"lr": 2e-5},
    open_presets=(
        Preset("hf", "any other, from --init-from", HuggingFace(), SHARED | {"tokenizer": None}, twin="hf-tiny"),
        twin_preset("hf-tiny", "the same, made narrow", HuggingFace(), seq_length=128),
    ),
)


def pretrain_recipe(model: str | None = None, **options: Unpack[TextKeywords]) -> Recipe[Llama3, Text]:
    """A recipe for a preset. The keywords are the command line's flags, with underscores."""
    return pretraining(FAMILY, model, options)


def finetune_recipe(model: str | None = None, **options: Unpack[TextKeywords]) -> Recipe[Llama3, Text]:
    """As `pretrain_recipe`, for full fine-tuning or, with `finetune="lora"`, for LoRA."""
    return finetuning(FAMILY, model, options)

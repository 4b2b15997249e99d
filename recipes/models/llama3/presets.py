"""The presets of Llama 3 and SmolLM2."""

from recipes.models.llama3 import LLAMA3_8B, LLAMA3_70B, TINY, TINY_VOCABULARY, TOKENIZER, VOCABULARY, Llama3, SmolLM2
from recipes.models.transformer import LANGUAGE_DEFAULTS, Stack
from recipes.spec.family import Preset, twin_preset

PRESETS = (
    Preset(
        "llama3-8b",
        "Llama 3 8B",
        Llama3(LLAMA3_8B, VOCABULARY),
        LANGUAGE_DEFAULTS | {"tokenizer": TOKENIZER},
        twin="tiny",
        published=TOKENIZER,
    ),
    Preset(
        "llama3-70b",
        "Llama 3 70B",
        Llama3(LLAMA3_70B, VOCABULARY),
        LANGUAGE_DEFAULTS
        | {
            "tokenizer": TOKENIZER,
            "num_gpus": 64,
            "tp": 4,
            "pp": 4,
            "cp": 2,
            "vp": 10,
        },  # NVIDIA's VP of 5 leaves little room
        twin="tiny",
        published="meta-llama/Meta-Llama-3-70B",
    ),
    Preset(
        "smollm2-135m",
        "SmolLM2 135M, a Llama with tied embeddings that CPU ranks can fine-tune",
        SmolLM2(Stack(layers=30, hidden=576, ffn=1536, heads=9, kv_groups=3), 49_152),
        LANGUAGE_DEFAULTS | {"tokenizer": "HuggingFaceTB/SmolLM2-135M", "seq_length": 2048},
        twin="tiny-tied",
        published="HuggingFaceTB/SmolLM2-135M",
    ),
    twin_preset("tiny", "four blocks, with grouped queries", Llama3(TINY, TINY_VOCABULARY), seq_length=128),
    twin_preset("tiny-tied", "the same, with tied embeddings", SmolLM2(TINY, TINY_VOCABULARY), seq_length=128),
)

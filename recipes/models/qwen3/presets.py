"""Qwen3's presets."""

from recipes.models.llama3 import TINY, TINY_VOCABULARY
from recipes.models.qwen3 import Qwen3, Qwen3Moe
from recipes.models.transformer import LANGUAGE_DEFAULTS, Stack
from recipes.spec.family import Preset, twin_preset

VOCABULARY = 151_936

PRESETS = (
    Preset(
        "qwen3-8b",
        "Qwen3 8B",
        Qwen3(Stack(layers=36, hidden=4096, ffn=12288, heads=32, kv_groups=8), VOCABULARY),
        LANGUAGE_DEFAULTS | {"tokenizer": "Qwen/Qwen3-8B", "seq_length": 4096},
        twin="tiny-qwen3",
        published="Qwen/Qwen3-8B",
        by_name_only=True,
    ),
    Preset(
        "qwen3-30b-a3b",
        "Qwen3 30B-A3B, which sends each token to 8 of 128 experts",
        Qwen3Moe(Stack(layers=48, hidden=2048, ffn=768, heads=32, kv_groups=4, head_dim=128), VOCABULARY),
        LANGUAGE_DEFAULTS | {"tokenizer": "Qwen/Qwen3-30B-A3B", "seq_length": 4096, "num_gpus": 16, "pp": 2, "ep": 8},
        twin="tiny-qwen3-moe",
        published="Qwen/Qwen3-30B-A3B",
        by_name_only=True,
    ),
    twin_preset("tiny-qwen3", "four blocks", Qwen3(TINY, TINY_VOCABULARY), seq_length=128),
    twin_preset(
        "tiny-qwen3-moe",
        "four blocks, which send each token to 2 of 4 experts",
        Qwen3Moe(Stack(4, 64, 96, 4, 2), TINY_VOCABULARY, experts=4, experts_per_token=2),
        seq_length=128,
    ),
)

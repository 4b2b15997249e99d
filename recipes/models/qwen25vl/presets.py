"""Qwen2.5-VL's presets."""

from recipes.models.qwen25vl import Qwen25VL
from recipes.models.transformer import Stack
from recipes.spec.family import Preset, twin_preset


def decoder(layers: int, hidden: int, ffn: int, heads: int, kv_groups: int) -> Stack:
    return Stack(layers, hidden, ffn, heads, kv_groups, qkv_bias=True)


def vit(layers: int, hidden: int, ffn: int, heads: int) -> Stack:
    return Stack(layers, hidden, ffn, heads, heads, bias=True)


# With 8,192 tokens in every sample, the first stage's activations fit an H100 only with recompute.
SHARED = {
    "tokenizer": "Qwen/Qwen2.5-VL-7B-Instruct",
    "global_batch_size": 64,
    "pp": 2,
    "recompute": "full",
    "overlap_param_gather": True,
}
PRESETS = (
    Preset(
        "qwen25vl-7b",
        "Qwen2.5-VL 7B",
        Qwen25VL(decoder(28, 3584, 18944, 28, 4), 152_064, vit(32, 1280, 3420, 16)),
        SHARED,
        twin="tiny",
        published="Qwen/Qwen2.5-VL-7B-Instruct",
    ),
    Preset(
        "qwen25vl-32b",
        "Qwen2.5-VL 32B",
        Qwen25VL(decoder(64, 5120, 27648, 40, 8), 152_064, vit(32, 1280, 3456, 16)),
        SHARED | {"num_gpus": 32, "tp": 4},
        twin="tiny",
        published="Qwen/Qwen2.5-VL-32B-Instruct",
    ),
    twin_preset(
        "tiny",
        "six vision blocks, some of them windowed, and four language blocks",
        Qwen25VL(decoder(4, 64, 192, 4, 2), 320, vit(6, 32, 64, 2), full_attention_every=3),
        seq_length=128,
        max_image_tokens=36,
    ),
)

"""NeVA's presets."""

from recipes.models.llama3 import LLAMA3_8B, TINY, TINY_VOCABULARY, TOKENIZER, VOCABULARY
from recipes.models.neva import Neva
from recipes.models.transformer import Stack
from recipes.spec.family import Preset, twin_preset


def clip(layers: int, hidden: int, heads: int) -> Stack:
    return Stack(layers, hidden, 4 * hidden, heads, heads, gated=False, bias=True, layer_norm=True)


PRESETS = (
    Preset(
        "neva-llama3-8b",
        "CLIP ViT-L/14 at 336 px, and Llama 3 8B",
        # LLaVA reads CLIP's second to last layer, so the 24th is not built.
        Neva(LLAMA3_8B, VOCABULARY, clip(23, 1024, 16)),
        {"tokenizer": TOKENIZER, "global_batch_size": 128, "overlap_param_gather": True},
        twin="tiny",
    ),
    twin_preset(
        "tiny",
        "two CLIP blocks and four Llama blocks",
        Neva(TINY, TINY_VOCABULARY, clip(2, 32, 2), image_size=56),
        seq_length=128,
    ),
)

"""A family in a package of its own. After `pip install examples/family`, it is `megarecipes wide`."""

from recipes.models.llama3 import Llama3
from recipes.models.transformer import Stack
from recipes.spec.data import Text
from recipes.spec.family import Family, Preset, twin_preset

WIDE = Llama3(Stack(layers=8, hidden=8192, ffn=28672, heads=64, kv_groups=8), vocabulary=49_152)
TINY = Llama3(Stack(layers=2, hidden=128, ffn=256, heads=4, kv_groups=2), vocabulary=320)

FAMILY = Family[Llama3, Text](
    name="wide",
    summary="shallow, wide decoders",
    data=Text,
    presets=(
        Preset("wide-8b", "eight blocks", WIDE, {"tokenizer": "HuggingFaceTB/SmolLM2-135M"}, twin="tiny"),
        twin_preset("tiny", "two blocks", TINY, seq_length=128),
    ),
)

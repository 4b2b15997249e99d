"""The presets that stand for any causal language model of transformers, and their rule."""

from recipes.datasets.indexed import has_samples
from recipes.models.hf_text import HuggingFace
from recipes.models.transformer import LANGUAGE_DEFAULTS
from recipes.spec.data import Text
from recipes.spec.family import Preset, twin_preset
from recipes.spec.faults import Findings
from recipes.spec.fixes import drop, use
from recipes.spec.plan import Plan
from recipes.spec.rules import rule_for

PRESETS = (
    Preset("hf", "any other, from --init-from", HuggingFace(), LANGUAGE_DEFAULTS, twin="hf-tiny"),
    twin_preset("hf-tiny", "the same, made narrow", HuggingFace(), seq_length=128),
)

MOST_BYTE_TOKENS = 1024  # a model with more was not trained with a token for each byte


@rule_for(HuggingFace)
def own_class(plan: Plan[HuggingFace, Text]) -> Findings:
    """A model in transformers' own class has a tokenizer, keeps to its context, and is packed only if it can be."""
    model, data = plan.architecture, plan.data
    if has_samples(data) and not data.tokenizer and model.rows > MOST_BYTE_TOKENS:
        yield f"{plan.saving.init_from} has no tokenizer", "give --tokenizer, a folder or an id", "tokenizer"
    if model.context and data.seq_length > model.context:
        yield f"--seq-length {data.seq_length} is past the model's context", use(seq_length=model.context)
    if data.pack and not model.packs:
        yield f"--pack cannot keep the samples of a sequence apart in {model.model_type}", drop("pack")

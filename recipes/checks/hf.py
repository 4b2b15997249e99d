"""Rules for models that train in transformers' own class."""

from recipes.checks.registry import rule_for
from recipes.checks.samples import has_samples
from recipes.models.hf import HuggingFace
from recipes.models.hf_vision import HuggingFaceVision
from recipes.spec.data import SizedImages, Text
from recipes.spec.faults import Findings
from recipes.spec.fixes import drop, use
from recipes.spec.plan import Plan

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


@rule_for(HuggingFaceVision)
def own_processor(plan: Plan[HuggingFaceVision, SizedImages]) -> Findings:
    """A model's own processor makes one sample at a time, and limits an image's tokens only if they follow its area."""
    if (size := plan.batch.micro_batch_size) > 1:
        yield (
            f"--micro-batch-size {size}: the samples of {plan.architecture.model_type} are not joined",
            use(micro_batch_size=1),
        )
    if plan.was_given("max_image_tokens") and not plan.architecture.token_side:
        yield "--max-image-tokens has no effect on this model's processor", drop("max_image_tokens")

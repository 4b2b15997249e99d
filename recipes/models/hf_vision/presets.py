"""The preset that stands for any image-text model of transformers, and its rule."""

from recipes.models.hf_vision import HuggingFaceVision
from recipes.spec.data import SizedImages
from recipes.spec.family import Preset
from recipes.spec.faults import Findings
from recipes.spec.fixes import drop, use
from recipes.spec.plan import Plan
from recipes.spec.rules import rule_for

PRESETS = (Preset("hf", "any other, from --init-from", HuggingFaceVision(), {"global_batch_size": 64}, twin="tiny"),)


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

"""What sampling during training needs, between two steps, when no activation is held."""

from dataclasses import replace
from typing import Any

from recipes.estimate.state import weight_bytes
from recipes.models.denoiser import Denoiser
from recipes.spec.features.recording import REPLY_TOKENS
from recipes.spec.plan import Plan
from recipes.spec.work import FP32

TEMPLATE_TOKENS = 64  # assumed, for a chat's markup and its system turn


def sampling_bytes(plan: Plan[Any, Any]) -> int:
    """A denoiser decodes, with the encoders that training does not hold. A reply has the logits of all its tokens."""
    model, data, records, width = plan.architecture, plan.data, plan.records, weight_bytes(plan)
    if not records.sample_prompt:
        return 0
    if isinstance(model, Denoiser):
        loaded = model.encoder_bytes(replace(data, encoded=False, encode_once=False), width) - model.encoder_bytes(
            data, width
        )
        return loaded + (model.decoding_bytes(data) if data.encoders else 0)
    tokens = TEMPLATE_TOKENS + max(len(each.encode()) for each in records.sample_prompt)  # a byte is at most one
    tokens += (records.sample_steps or REPLY_TOKENS) + (model.most_image_tokens(data) if records.sample_image else 0)
    return tokens * model.vocabulary * (width + FP32)

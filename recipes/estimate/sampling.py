"""The encoders of an image model, and what sampling needs between two steps, when no activation is held."""

from dataclasses import replace
from typing import Any

from recipes.estimate.state import packed_bytes, weight_bytes
from recipes.models.denoiser import DECODED_TILE, Denoiser, decodes_in_tiles
from recipes.spec.features.recording import REPLY_TOKENS
from recipes.spec.plan import Plan
from recipes.spec.work import FP32

TEMPLATE_TOKENS = 64  # assumed, for a chat's markup and its system turn


def _has_encoders(plan: Plan[Any, Any]) -> bool:
    return isinstance(plan.architecture, Denoiser) and bool(plan.data.path and plan.data.encoders)


def loaded_encoder_bytes(plan: Plan[Any, Any], on_device: bool = True) -> int:
    """The published encoders, when they are loaded. The VAE stays in fp32, and --swap-blocks swaps all text blocks."""
    if not _has_encoders(plan):
        return 0
    sizes, width, format = plan.architecture.encoders, weight_bytes(plan), plan.tuning.quantize
    stored = packed_bytes(format, width) if format and plan.data.quantize_encoders else width
    is_swapped = plan.memory.swap_blocks and on_device and not plan.data.train_text_encoder
    held = min(sizes.blocks, 2) if is_swapped else sizes.blocks
    return round((sizes.text - sizes.blocks * sizes.block) * width + held * sizes.block * stored + sizes.vae * FP32)


def held_encoder_bytes(plan: Plan[Any, Any]) -> int:
    """Those that stay beside the model as it trains."""
    is_freed = (
        not _has_encoders(plan) or plan.data.encoded or (plan.data.encode_once and not plan.data.train_text_encoder)
    )
    return 0 if is_freed else loaded_encoder_bytes(plan)


def encoding_bytes(plan: Plan[Any, Any]) -> int:
    """What is held before the model is built, to encode the samples or the prompts."""
    if not _has_encoders(plan) or not (plan.data.encode_once or plan.records.sample_prompt):
        return 0
    return loaded_encoder_bytes(plan) + (plan.architecture.encoding_bytes(plan.data) if plan.data.encode_once else 0)


def sampling_bytes(plan: Plan[Any, Any]) -> int:
    """A denoiser loads its VAE, and decodes. A reply has the logits of all its tokens."""
    model, data, records, width = plan.architecture, plan.data, plan.records, weight_bytes(plan)
    if not records.sample_prompt:
        return 0
    if isinstance(model, Denoiser):
        most = DECODED_TILE if decodes_in_tiles(plan) else 2**31
        decoding = model.decoding_bytes(replace(data, height=min(data.height, most), width=min(data.width, most)))
        return decoding + (0 if held_encoder_bytes(plan) else model.encoders.vae * FP32) if _has_encoders(plan) else 0
    tokens = TEMPLATE_TOKENS + max(len(each.encode()) for each in records.sample_prompt)  # a byte is at most one
    tokens += (records.sample_steps or REPLY_TOKENS) + (model.most_image_tokens(data) if records.sample_image else 0)
    return tokens * model.vocabulary * (width + FP32)

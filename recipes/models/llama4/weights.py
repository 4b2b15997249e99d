"""transformers' Llama 4. A run on text alone carries the vision tower of published weights along, unchanged."""

from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import Llama4ForCausalLM, Llama4ForConditionalGeneration, Llama4Processor

from recipes.backend.data.processors import llama4_processor
from recipes.backend.hf.language import PublishedLanguage
from recipes.backend.hf.links import Link, Links, attention, gated_mlp, layer, layers, norms, plain_mlp
from recipes.models.llama4 import Llama4
from recipes.models.transformer import PATCH
from recipes.spec.data import TextOrConversations
from recipes.spec.plan import Plan

# NeMo's scaling for Scout.
LONG_CONTEXT = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG_CONTEXT["original_max_position_embeddings"] = 8192
VISION = {"patch_embedding.linear": "conv1._linear", "layernorm_pre": "ln_pre", "layernorm_post": "ln_post"}


def _expert(index: int, experts: Tensor) -> Tensor:
    return experts[index].T


class PublishedLlama4(PublishedLanguage):
    plan: Plan[Llama4, TextOrConversations]

    def network_class(self) -> Any:
        has_towers = "text_config" in (self.given_config or self.published.config)
        return Llama4ForConditionalGeneration if has_towers else Llama4ForCausalLM

    def positions(self) -> dict[str, Any]:
        return {"rope_theta": 500_000, "rope_scaling": LONG_CONTEXT if self.plan.architecture.long_context else None}

    def image_tokens(self) -> dict[str, int]:
        tokens = {
            "boi_token_index": "<|image_start|>",
            "image_token_index": "<|patch|>",
            "eoi_token_index": "<|image_end|>",
        }
        return {key: self.vocabulary.markup(token)[0] for key, token in tokens.items() if self.plan.architecture.vision}

    def image_mark(self) -> str | None:
        return "<|image|>" if self.plan.architecture.vision else None

    def processor(self, folder: Path, tokenizer: Any) -> Any:
        images = llama4_processor(self.plan.architecture.image_size, self.plan.data.max_tiles)
        return self.plan.architecture.vision and Llama4Processor(images, tokenizer, patch_size=PATCH)

    def links(self) -> Links:
        prefix = "language_model." if self.network_class() is Llama4ForConditionalGeneration else ""
        yield from self.decoder(f"{prefix}model", f"{prefix}lm_head")
        if not (vision := self.plan.architecture.vision):
            return
        yield from layer("multi_modal_projector.linear_1", "projector.encoder")
        yield from layers("vision_model.", "vision.", VISION)
        yield from plain_mlp("vision_model.vision_adapter.mlp", "vision.adapter.mlp.encoder")
        yield Link("vision_model.class_embedding", "vision.class_token", view=lambda token: token[None, None])
        yield Link("vision_model.positional_embedding_vlm", "vision.position_embeddings.weight")
        for index in range(vision.layers):
            theirs, ours = f"vision_model.model.layers.{index}", f"vision.decoder.layers.{index}"
            yield from (
                *attention(theirs, ours, vision),
                *norms(theirs, ours),
                *plain_mlp(f"{theirs}.mlp", f"{ours}.mlp"),
            )

    def rest_of_block(self, theirs: str, ours: str, index: int) -> Links:
        llama, their_mlp = self.plan.architecture, f"{theirs}.feed_forward"
        if llama.dense_every_other and index % 2 == 0:
            yield from (*norms(theirs, ours), *gated_mlp(their_mlp, f"{ours}.mlp", llama.text.ffn))
            return
        yield from layer(f"{theirs}.input_layernorm", f"{ours}.self_attention.linear_qkv.layer_norm")
        yield from layer(f"{theirs}.post_attention_layernorm", f"{ours}.pre_mlp_layernorm")
        yield from layer(f"{their_mlp}.router", f"{ours}.mlp.router")
        yield from gated_mlp(f"{their_mlp}.shared_expert", f"{ours}.mlp.shared_experts", llama.expert_ffn)
        for expert in range(llama.experts):
            for name, number in (("gate_up_proj", 1), ("down_proj", 2)):
                weight = f"{ours}.mlp.experts.{expert}.linear_fc{number}.weight"
                yield Link(f"{their_mlp}.experts.{name}", weight, view=partial(_expert, expert))

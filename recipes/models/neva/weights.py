"""transformers' LLaVA. CLIP's last block and final norm take no part in it, and have no links."""

from pathlib import Path
from typing import Any, ClassVar

from transformers import LlavaForConditionalGeneration, LlavaProcessor

from recipes.backend.data.processors import neva_processor
from recipes.backend.hf.links import Link, Links, attention, layers, norms, plain_mlp
from recipes.models.llama3.weights import PublishedLlama3
from recipes.models.neva import Neva
from recipes.models.transformer import PATCH
from recipes.spec.data import Conversations
from recipes.spec.plan import Plan

CLIP, STORED_CLIP = "model.vision_tower.", "vision_tower.vision_model."
EMBEDDINGS = {"embeddings.patch_embedding": "conv1", "embeddings.position_embedding": "position_embeddings"}


class PublishedNeva(PublishedLlama3):
    plan: Plan[Neva, Conversations]
    network = LlavaForConditionalGeneration
    stored_prefixes: ClassVar = {
        # transformers 5 leaves `vision_model` out, and published files have it.
        **dict.fromkeys((f"model.{STORED_CLIP}", CLIP, STORED_CLIP, "vision_tower."), STORED_CLIP),
        "model.language_model.": "language_model.model.",
        "lm_head.": "language_model.lm_head.",
        "model.": "",
    }

    def image_tokens(self) -> dict[str, int]:
        # NeVA's placeholder is outside the vocabulary. The last token of Llama 3's is a reserved one.
        model = self.plan.architecture
        last = model.vocabulary - self.plan.data.added_tokens - 1
        return {"image_token_index": last, "image_seq_length": model.most_image_tokens()}

    def processor(self, folder: Path, tokenizer: Any) -> Any:
        images, mark = neva_processor(self.plan.architecture.image_size), self.image_mark()
        settings = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1, "image_token": mark}
        return mark and LlavaProcessor(images, tokenizer, patch_size=PATCH, **settings)

    def image_mark(self) -> str | None:
        is_llava = self.given_config and not self.plan.saving.init_vision
        number = self.skeleton.config.image_token_id if is_llava else self.image_tokens()["image_token_index"]
        return self.vocabulary.core.id_to_token(number)

    def links(self) -> Links:
        yield from self.decoder("model.language_model", "lm_head")
        yield from layers("model.multi_modal_projector.linear_", "projector.encoder.linear_fc", {"1": "1", "2": "2"})
        yield from layers(CLIP, "vision.", EMBEDDINGS | {"pre_layrnorm": "ln_pre"})
        yield Link(CLIP + "embeddings.class_embedding", "vision.class_token", view=lambda token: token[None, None])
        for index in range(self.plan.architecture.vision.layers):
            theirs, ours = f"{CLIP}encoder.layers.{index}", f"vision.decoder.layers.{index}"
            yield from attention(theirs, ours, self.plan.architecture.vision, output="out_proj")
            yield from norms(theirs, ours, "layer_norm1", "layer_norm2")
            yield from plain_mlp(f"{theirs}.mlp", f"{ours}.mlp")

"""transformers' Qwen2.5-VL."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import Qwen2_5_VLForConditionalGeneration, Qwen2_5_VLProcessor, Qwen2VLVideoProcessor

from recipes.backend.data.processors import qwen_processor
from recipes.backend.hf.language import PublishedLanguage
from recipes.backend.hf.links import Links, gated_mlp, layer, layers, norms, qkv_rows
from recipes.models.qwen25vl import MERGED, Qwen25VL
from recipes.spec.data import SizedImages
from recipes.spec.plan import Plan
from recipes.stored.hub import VIDEO_PROCESSOR

OUTER = {
    "patch_embed.proj": "vision.conv1",
    "merger.ln_q": "vision.decoder.final_layernorm",
    "merger.mlp.0": "projector.encoder.linear_fc1",
    "merger.mlp.2": "projector.encoder.linear_fc2",
}


class PublishedQwen25VL(PublishedLanguage):
    plan: Plan[Qwen25VL, SizedImages]
    network = Qwen2_5_VLForConditionalGeneration
    stored_prefixes: ClassVar = {"model.language_model.": "model.", "model.visual.": "visual."}

    def positions(self) -> dict[str, Any]:
        shares = self.published.config["text_config"]["rope_scaling"]
        return {"rope_theta": 1_000_000, "rope_scaling": {"rope_type": "default", **shares}}

    def adopt(self, network: nn.Module, spare: Mapping[str, Tensor]) -> None:
        super().adopt(network, spare)
        network.tokens_per_second = self.skeleton.config.vision_config.tokens_per_second

    def image_tokens(self) -> dict[str, int]:
        (start,), _, (end,) = map(self.vocabulary.markup, self.plan.architecture.chat.image)
        # A twin's tokenizer has no placeholder, and does not use the last id.
        image = self.vocabulary.tokenizer.get_vocab().get("<|image_pad|>", self.plan.architecture.vocabulary - 1)
        return {"vision_start_token_id": start, "vision_end_token_id": end, "image_token_id": image}

    def image_mark(self) -> str:
        return "<|image_pad|>".join(self.plan.architecture.chat.image[::2])

    def processor(self, folder: Path, tokenizer: Any) -> Any:
        has_own = (folder / VIDEO_PROCESSOR).exists()
        clips = Qwen2VLVideoProcessor.from_pretrained(folder) if has_own else Qwen2VLVideoProcessor()
        return Qwen2_5_VLProcessor(qwen_processor(self.plan.data.max_image_tokens), tokenizer, clips)

    def image_inputs(self, fields: dict[str, Any], tokens: Tensor) -> dict[str, Tensor]:
        return {
            "mm_token_type_ids": (tokens < 0).int(),
            "pixel_values": torch.cat(fields["images"]),
            "image_grid_thw": torch.tensor(
                [(1, MERGED * rows, MERGED * columns) for rows, columns, *_ in fields["grids"]]
            ),
        }

    def links(self) -> Links:
        vision = self.plan.architecture.vision
        yield from self.decoder("model.language_model", "lm_head")
        yield from layers("model.visual.", "", OUTER)
        rows = torch.cat(qkv_rows(vision.heads, vision.heads, vision.head_size))
        for index in range(vision.layers):
            theirs, ours = f"model.visual.blocks.{index}", f"vision.decoder.layers.{index}"
            yield from layer(f"{theirs}.attn.qkv", f"{ours}.self_attention.linear_qkv", rows)
            yield from layer(f"{theirs}.attn.proj", f"{ours}.self_attention.linear_proj")
            yield from norms(theirs, ours, "norm1", "norm2")
            yield from gated_mlp(f"{theirs}.mlp", f"{ours}.mlp", vision.ffn)

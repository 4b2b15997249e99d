"""diffusers' Z-Image."""

import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from diffusers import FlowMatchEulerDiscreteScheduler, ZImagePipeline, ZImageTransformer2DModel
from diffusers.models.transformers.transformer_z_image import ZImageTransformerBlock
from torch import Tensor, nn
from transformers import Qwen3Config, Qwen3Model

from recipes.backend.data.encoders import image_latents, small_decoder
from recipes.backend.hf.flow import FlowAdapter


class ZImageAdapter(FlowAdapter):
    network = ZImageTransformer2DModel
    block_types = (ZImageTransformerBlock,)

    def pipeline(self, network: nn.Module, encoders: Any) -> Any:
        sizes = small_decoder(self.plan.architecture.text_size, layers=2)
        return ZImagePipeline(
            self.scheduler(FlowMatchEulerDiscreteScheduler(shift=3.0)),
            encoders.image_vae(16),
            encoders.model("text_encoder", Qwen3Model, lambda: Qwen3Model(Qwen3Config(**sizes))),
            encoders.chat_tokenizer(),
            network,
        )

    def encode_text(self, pipeline: Any, caption: str, references: Sequence[Tensor]) -> Tensor:
        return pipeline.encode_prompt(caption, do_classifier_free_guidance=False, **self.sampling())[0][0]

    def encode_image(self, pipeline: Any, pixels: Tensor) -> Tensor:
        return image_latents(pipeline.vae, pixels)

    def velocity(self, network: Callable[..., Tensor], noised: Tensor, sigma: Tensor, batch: dict[str, Any]) -> Tensor:
        """It takes captions without padding. Its time runs from the noise to the image, and so does its prediction."""
        text = batch["prompt_embeds"]
        lengths = text.any(dim=2).sum(dim=1).clamp(min=1).tolist()
        captions = [each[:length] for each, length in zip(text, lengths, strict=True)]
        return -network(x=list(noised.unsqueeze(2)), t=1 - sigma, cap_feats=captions).squeeze(2)

    def splitting(self, model: nn.Module) -> tuple[dict[str, Any], list[nn.Module]]:
        """diffusers has no plan for it. Each rank runs the few refiners on all tokens."""
        tokens = SimpleNamespace(split_dim=1, split_output=False)
        plan = {"layers.0": {"x": tokens}, "layers.*": {"attn_mask": tokens, "freqs_cis": tokens}}
        outputs = {"all_final_layer.*": SimpleNamespace(gather_dim=1)}
        return plan | outputs, [block.attention for block in model.layers]

    def kohya_name(self, layer: str) -> str:
        return re.sub("to_[qkv]$", "qkv", layer).replace("to_out.0", "out")

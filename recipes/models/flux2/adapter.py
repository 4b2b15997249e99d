"""diffusers' FLUX.2."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from diffusers import (
    AutoencoderKLFlux2,
    FlowMatchEulerDiscreteScheduler,
    Flux2KleinPipeline,
    Flux2Pipeline,
    Flux2Transformer2DModel,
)
from diffusers.models.transformers.transformer_flux2 import Flux2SingleTransformerBlock, Flux2TransformerBlock
from torch import Tensor, nn

from recipes.backend.data.encoders import small_decoder
from recipes.backend.hf.flow import FlowAdapter
from recipes.backend.patches.diffusers import pipeline_latents
from recipes.models.denoiser import REFERENCES
from recipes.models.flux2 import PATCH_VALUES, STATES

# The parts of a layer's name in Black Forest Labs' code.
MAKERS = {
    r"single_transformer_blocks(.\d+).attn.to_qkv_mlp_proj": r"single_blocks\1.linear1",
    r"single_transformer_blocks(.\d+).attn.to_out": r"single_blocks\1.linear2",
    "transformer_blocks": "double_blocks",
    "attn.to_[qkv]$": "img_attn.qkv",
    "attn.add_._proj": "txt_attn.qkv",
    "attn.to_out.0": "img_attn.proj",
    "attn.to_add_out": "txt_attn.proj",
    "ff_context": "txt_mlp",
    "ff": "img_mlp",
    "linear_in": "0",
    "linear_out": "2",
}


class Flux2Adapter(FlowAdapter):
    network = Flux2Transformer2DModel
    block_types = (Flux2TransformerBlock, Flux2SingleTransformerBlock)

    def pipeline(self, network: nn.Module, encoders: Any) -> Any:
        cls = transformers.Mistral3ForConditionalGeneration
        text = small_decoder(self.plan.architecture.text_size // STATES, layers=30)
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        encoder = encoders.model(
            "text_encoder", cls, lambda: cls(cls.config_class(vision_config=vision, text_config=text))
        )
        return Flux2Pipeline(
            *self._shared(encoders), encoder, encoders.processor("tokenizer", encoders.chat_tokenizer), network
        )

    def _shared(self, encoders: Any) -> tuple[Any, Any]:
        scheduler = self.scheduler(FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True))
        return scheduler, encoders.image_vae(PATCH_VALUES // 4, AutoencoderKLFlux2)

    def encode_text(self, pipeline: Any, caption: str, references: Sequence[Tensor]) -> Tensor:
        return pipeline.encode_prompt(caption, max_sequence_length=self.plan.data.text_length)[0][0]

    def encode_image(self, pipeline: Any, pixels: Tensor) -> Tensor:
        return pipeline_latents(pipeline, pixels)

    def velocity(self, network: Callable[..., Tensor], noised: Tensor, sigma: Tensor, batch: dict[str, Any]) -> Tensor:
        text, (count, _, height, width) = batch["prompt_embeds"], noised.shape
        images = (
            torch.cat([noised[:, None], batch[REFERENCES].to(noised)], dim=1)
            if REFERENCES in batch
            else noised[:, None]
        )

        def places(*sizes: int) -> Tensor:
            """An image's time is 10 times its number. Its rows and columns follow, and then a word's place."""
            time, *others = (torch.arange(size, device=noised.device) for size in sizes)
            return torch.cartesian_prod(10 * time, *others).expand(count, -1, -1)

        predicted = network(
            hidden_states=images.movedim(2, -1).flatten(1, 3),
            encoder_hidden_states=text,
            timestep=sigma,
            img_ids=places(images.shape[1], height, width, 1),
            txt_ids=places(1, 1, 1, text.shape[1]),
            guidance=torch.full_like(sigma, self.plan.data.guidance)
            if "guidance" in self.plan.architecture.offers
            else None,
        )
        return predicted[:, : height * width].mT.unflatten(2, (height, width))

    def kohya_name(self, layer: str) -> str:
        for ours, theirs in MAKERS.items():
            layer = re.sub(ours, theirs, layer)
        return layer


class KleinAdapter(Flux2Adapter):
    def pipeline(self, network: nn.Module, encoders: Any) -> Any:
        cls, sizes = transformers.Qwen3ForCausalLM, small_decoder(self.plan.architecture.text_size // STATES, layers=27)
        encoder = encoders.model("text_encoder", cls, lambda: cls(cls.config_class(**sizes)))
        is_distilled = encoders.index().get("is_distilled", False)  # it then samples without a negative prompt
        return Flux2KleinPipeline(*self._shared(encoders), encoder, encoders.chat_tokenizer(), network, is_distilled)

"""diffusers' Qwen-Image and Qwen-Image-Edit."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
import transformers
from diffusers import (
    AutoencoderKLQwenImage,
    FlowMatchEulerDiscreteScheduler,
    QwenImagePipeline,
    QwenImageTransformer2DModel,
)
from diffusers.models.transformers.transformer_qwenimage import QwenImageTransformerBlock
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus as editing
from einops import rearrange
from torch import Tensor, nn
from torchvision.transforms.functional import to_pil_image

from recipes.backend.data.encoders import small_decoder
from recipes.backend.device import sent
from recipes.backend.hf.base import Request
from recipes.backend.hf.flow import FlowAdapter
from recipes.models.denoiser import REFERENCES

MARKS = ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|im_start|>", "<|im_end|>")  # tokens 258 and on


class QwenImageAdapter(FlowAdapter):
    network = QwenImageTransformer2DModel
    block_types = (QwenImageTransformerBlock,)

    def pipeline(self, network: nn.Module, encoders: Any) -> Any:
        return self._made(QwenImagePipeline, encoders, transformer=network)

    def _made(self, kind: Any, encoders: Any, **parts: Any) -> Any:
        cls, size = transformers.Qwen2_5_VLForConditionalGeneration, self.plan.architecture.text_size
        text = small_decoder(size, layers=2) | {
            "rope_scaling": {"type": "mrope", "mrope_section": [size // 4, size // 8, size // 8]}
        }
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": size}
        del text["head_dim"]
        config = {"text_config": text, "vision_config": vision, "image_token_id": 258, "vision_start_token_id": 259}
        pipeline = kind(
            scheduler=self.scheduler(FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)),
            vae=encoders.video_vae(16, AutoencoderKLQwenImage),
            text_encoder=encoders.model("text_encoder", cls, lambda: cls(cls.config_class(**config))),
            tokenizer=encoders.chat_tokenizer(MARKS),
            **parts,
        )
        if not encoders.has_tokenizers:  # it drops the system message by its length, which is longer in bytes
            pipeline.prompt_template_encode_start_idx = len(
                pipeline.tokenizer.encode(pipeline.prompt_template_encode.partition("{}")[0])
            )
        return pipeline

    def prepare(self, model: nn.Module) -> None:
        """Nothing uses the last block's text. It gets a gradient of zero, since Megatron waits for every gradient."""
        model.transformer_blocks[-1].register_forward_hook(lambda _, __, both: (both[0], both[1] + 0 * both[0].mean()))

    def encode_text(self, pipeline: Any, caption: str, references: Sequence[Tensor]) -> Tensor:
        return pipeline.encode_prompt(caption)[0][0]

    def encode_image(self, pipeline: Any, pixels: Tensor) -> Tensor:
        mean, std = (
            sent(torch.tensor(pipeline.vae.config[name])).view(-1, 1, 1) for name in ("latents_mean", "latents_std")
        )
        return (pipeline.vae.encode(pixels.unsqueeze(2)).latent_dist.mode().squeeze(2) - mean) / std

    def velocity(self, network: Callable[..., Tensor], noised: Tensor, sigma: Tensor, batch: dict[str, Any]) -> Tensor:
        text, rows, columns = batch["prompt_embeds"], noised.shape[2] // 2, noised.shape[3] // 2
        images = (
            torch.cat([noised[:, None], batch[REFERENCES].to(noised)], dim=1)
            if REFERENCES in batch
            else noised[:, None]
        )
        predicted = network(
            hidden_states=rearrange(images, "b n c (h y) (w x) -> b (n h w) (c y x)", y=2, x=2),
            encoder_hidden_states=text,
            encoder_hidden_states_mask=text.any(dim=2),
            timestep=sigma,
            img_shapes=[[(1, rows, columns)] * images.shape[1]] * len(noised),
        )
        return rearrange(predicted[:, : rows * columns], "b (h w) (c y x) -> b c (h y) (w x)", h=rows, y=2, x=2)

    def sampling(self) -> dict[str, Any]:
        return super().sampling() | {"negative_prompt": " "}  # without one, the pipeline does not guide


class QwenImageEditAdapter(QwenImageAdapter):
    def pipeline(self, network: nn.Module, encoders: Any) -> Any:
        def small() -> Any:
            images = transformers.Qwen2VLImageProcessor(min_pixels=56**2, max_pixels=56**2)
            return transformers.Qwen2_5_VLProcessor(
                images, encoders.chat_tokenizer(MARKS), transformers.Qwen2VLVideoProcessor()
            )

        return self._made(
            editing.QwenImageEditPlusPipeline,
            encoders,
            transformer=network,
            processor=encoders.processor("processor", small),
        )

    def encode_text(self, pipeline: Any, caption: str, references: Sequence[Tensor]) -> Tensor:
        """The text encoder sees the images too, made as small as the pipeline makes them."""
        width, height = editing.calculate_dimensions(
            editing.CONDITION_IMAGE_SIZE, references[0].shape[2] / references[0].shape[1]
        )
        images = [pipeline.image_processor.resize(to_pil_image(each), height, width) for each in references]
        return pipeline.encode_prompt(caption, images)[0][0]

    def _run(self, pipeline: Any, request: Request) -> Any:
        """The pipeline would scale the image to edit to a megapixel, whatever size was trained at."""
        with mock.patch.object(editing, "VAE_IMAGE_SIZE", self.plan.data.height * self.plan.data.width):
            return super()._run(pipeline, request)

"""diffusers' SDXL UNet, trained to predict the noise or v, with size and crop conditioning."""

import torch
from diffusers import DDPMScheduler, UNet2DConditionModel
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn
from transformers import CLIPTextModel, CLIPTextModelWithProjection

from recipes.backend.data.encoders import Pipeline, image_latents, tokenize
from recipes.backend.data.module import Sample
from recipes.backend.device import dtype_of
from recipes.backend.models.denoiser import DenoiserModel, Encode
from recipes.backend.models.diffusers import DiffusersNetwork, placeholder_config
from recipes.models.sdxl import IMAGE_CHANNELS, Sdxl
from recipes.spec.data import CaptionedClips
from recipes.spec.plan import Plan

VAE_STRIDE = 8


class SdxlModel(DenoiserModel):
    plan: Plan[Sdxl, CaptionedClips]
    block_types = (ResnetBlock2D, BasicTransformerBlock)

    def __init__(self, plan: Plan[Sdxl, CaptionedClips]) -> None:
        super().__init__(plan)
        self.config = placeholder_config(plan)
        self.noise_schedule = DDPMScheduler(
            beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", rescale_betas_zero_snr=plan.data.zero_snr
        )

    def network(self, vp_stage: int | None) -> nn.Module:
        unet = UNet2DConditionModel.from_config(self.plan.architecture.published().config)
        return DiffusersNetwork(self.config, unet)

    def encoders(self, pipeline: Pipeline) -> Encode:
        sizes = self.plan.architecture.clip_sizes
        vae = pipeline.image_vae(IMAGE_CHANNELS)
        towers = [
            (pipeline.tokenizer("tokenizer"), pipeline.clip("text_encoder", CLIPTextModel, sizes[0])),
            (pipeline.tokenizer("tokenizer_2"), pipeline.clip("text_encoder_2", CLIPTextModelWithProjection, sizes[1])),
        ]

        def encode(batch: Sample) -> Sample:
            length = self.plan.data.text_length
            outputs = [
                clip(tokenize(tokenizer, batch["caption"], length)["input_ids"], output_hidden_states=True)
                for tokenizer, clip in towers
            ]
            return {
                "latents": image_latents(vae, batch["pixels"]),
                "prompt_embeds": torch.cat([output.hidden_states[-2] for output in outputs], dim=-1),
                "pooled_prompt_embeds": outputs[1].text_embeds,
            }

        return encode

    def forward_step(self, batch: Sample) -> Tensor:
        latents, dtype = batch["latents"], dtype_of(self.plan)
        noise, level = batch["noise"], batch["level"]
        timesteps = (torch.special.ndtr(level) * 1000).long().clamp(max=999)  # uniform
        target = torch.stack(
            [latents.new_full((len(latents),), VAE_STRIDE * side) for side in latents.shape[2:]], dim=1
        )
        predicted = self(
            sample=self.noise_schedule.add_noise(latents, noise, timesteps).to(dtype),
            timestep=timesteps,
            encoder_hidden_states=batch["prompt_embeds"].to(dtype),
            added_cond_kwargs={
                "text_embeds": batch["pooled_prompt_embeds"].to(dtype),
                "time_ids": size_conditioning(batch.get("original_size", target), target),
            },
        )
        is_v = self.plan.data.objective == "v"
        return self.loss(
            predicted, self.noise_schedule.get_velocity(latents, noise, timesteps) if is_v else noise, batch
        )


def size_conditioning(original: Tensor, target: Tensor) -> Tensor:
    """SDXL's six size inputs: the original size, the top left corner of the central crop, and the size trained at."""
    scaled = original * (target / original).amax(dim=1, keepdim=True)
    return torch.cat([original, ((scaled - target) / 2).round(), target], dim=1)

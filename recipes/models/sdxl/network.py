"""diffusers' SDXL UNet, trained to predict the noise or v, with size and crop conditioning."""

from typing import Any

import torch
from diffusers import DDPMScheduler, UNet2DConditionModel
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn

from recipes.backend.data.encoders import Pipeline, image_latents
from recipes.backend.data.module import Sample
from recipes.backend.device import dtype_of, own_device
from recipes.backend.models.denoiser import DenoiserModel, Encode
from recipes.backend.models.diffusers import DiffusersNetwork, placeholder_config
from recipes.backend.seeds import seeded
from recipes.models.denoiser import TEXT_TOWER, TOWER
from recipes.models.sdxl import IMAGE_CHANNELS, Sdxl
from recipes.models.sdxl.text import AdaptedClips, embedded, load_clips, tokenizing
from recipes.spec.data import CaptionedClips
from recipes.spec.plan import Plan
from recipes.spec.seeds import seed_for

VAE_STRIDE = 8
EMBEDDINGS = "prompt_embeds", "pooled_prompt_embeds"


class Network(DiffusersNetwork):
    def forward(self, prompt_ids: Tensor | None = None, **inputs: Any) -> Any:
        """With `prompt_ids`, the adapted text encoders make the embeddings. With those alone, it returns them."""
        if prompt_ids is not None:
            tokens, pooled = self.text(prompt_ids)
            if not inputs:
                return tokens, pooled
            inputs["encoder_hidden_states"], inputs["added_cond_kwargs"]["text_embeds"] = tokens, pooled
        return super().forward(**inputs)


class SdxlModel(DenoiserModel):
    plan: Plan[Sdxl, CaptionedClips]
    block_types = (ResnetBlock2D, BasicTransformerBlock)

    def __init__(self, plan: Plan[Sdxl, CaptionedClips]) -> None:
        super().__init__(plan)
        self.config = placeholder_config(plan)
        self.noise_schedule = DDPMScheduler(
            beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", rescale_betas_zero_snr=plan.data.zero_snr
        )

    def configure_model(self, vp_stage: int | None = None) -> None:
        model = self.plan.architecture
        if model.clips and not hasattr(self, "module"):
            self.clips = load_clips(Pipeline(self.plan), model.clip_sizes)
        super().configure_model(vp_stage)

    def network(self, vp_stage: int | None) -> nn.Module:
        unet = UNet2DConditionModel.from_config(self.plan.architecture.published().config)
        network = Network(self.config, unet)
        if self.plan.architecture.clips:
            # The UNet's own adapters start from the same values with and without these.
            with seeded(seed_for(self.plan.training.seed, TEXT_TOWER), own_device()):
                network.text = AdaptedClips(self.clips, self.plan.tuning)
        return network

    def tower_roots(self, network: nn.Module) -> dict[str, nn.Module | None]:
        return {TEXT_TOWER: getattr(network, "text", None), TOWER: DiffusersNetwork(self.config, network.model)}

    def encoders(self, pipeline: Pipeline) -> Encode:
        model, vae = self.plan.architecture, pipeline.image_vae(IMAGE_CHANNELS)
        ids_of = tokenizing(pipeline, self.plan.data.text_length)
        clips = None if model.clips else load_clips(pipeline, model.clip_sizes)

        def encode(batch: Sample) -> Sample:
            ids = ids_of(batch["caption"])
            text = dict(zip(EMBEDDINGS, embedded(clips, ids), strict=True)) if clips else {"prompt_ids": ids}
            return {"latents": image_latents(vae, batch["pixels"]), **text}

        return encode

    def forward_step(self, batch: Sample) -> Tensor:
        latents, dtype = batch["latents"], dtype_of(self.plan)
        noise, level = batch["noise"], batch["level"]
        timesteps = (torch.special.ndtr(level) * 1000).long().clamp(max=999)  # uniform
        target = torch.stack(
            [latents.new_full((len(latents),), VAE_STRIDE * side) for side in latents.shape[2:]], dim=1
        )
        conditions = {"time_ids": size_conditioning(batch.get("original_size", target), target)}
        if "prompt_ids" in batch:
            text = {"prompt_ids": batch["prompt_ids"]}
        else:
            text = {"encoder_hidden_states": batch["prompt_embeds"].to(dtype)}
            conditions["text_embeds"] = batch["pooled_prompt_embeds"].to(dtype)
        noised = self.noise_schedule.add_noise(latents, noise, timesteps).to(dtype)
        predicted = self(sample=noised, timestep=timesteps, added_cond_kwargs=conditions, **text)
        is_v = self.plan.data.objective == "v"
        return self.loss(
            predicted, self.noise_schedule.get_velocity(latents, noise, timesteps) if is_v else noise, batch
        )


def size_conditioning(original: Tensor, target: Tensor) -> Tensor:
    """SDXL's six size inputs: the original size, the top left corner of the central crop, and the size trained at."""
    scaled = original * (target / original).amax(dim=1, keepdim=True)
    return torch.cat([original, ((scaled - target) / 2).round(), target], dim=1)

"""NeMo's FLUX and its flow-matching loss, with each sample's noise drawn from that sample's seed."""

import torch
from nemo.collections.diffusion.models.flux.model import FluxConfig, FluxModelParams, MegatronFluxModel
from torch import Tensor, nn
from transformers import CLIPTextModel, T5EncoderModel

from recipes.backend.data.encoders import CLIP_TOKENS, Pipeline, image_latents, tokenize
from recipes.backend.data.module import Sample
from recipes.backend.models.base import shared_config
from recipes.backend.models.denoiser import DenoiserModel, Encode
from recipes.backend.patches.nemo import use_megatrons_fp8_context
from recipes.backend.seeds import seeded
from recipes.models.flux import LATENT_CHANNELS, Flux
from recipes.spec.data import Captioned
from recipes.spec.plan import Plan

# The batch axis of each result of NeMo's `prepare_image_latent`.
BATCH_AXES = (1, 1, 1, 0, 0, 0)


def tanh_gelu(x: Tensor) -> Tensor:
    """GELU's tanh approximation, in one kernel. NeMo's is written out, and keeps seven tensors for backward."""
    return nn.functional.gelu(x, approximate="tanh")


class Model(DenoiserModel, MegatronFluxModel):
    plan: Plan[Flux, Captioned]

    def __init__(self, plan: Plan[Flux, Captioned]) -> None:
        flux = plan.architecture
        config = FluxConfig(
            num_joint_layers=flux.joint_blocks,
            num_single_layers=flux.single_blocks,
            hidden_size=flux.hidden,
            num_attention_heads=flux.heads,
            context_dim=flux.t5_size,
            vec_in_dim=flux.clip_size,
            guidance_embed=flux.guidance,
            qk_layernorm=True,  # FLUX always has these norms; Megatron sums their gradients under TP only if told
            activation_func=tanh_gelu,
            **shared_config(plan),
        )
        # Without encoders of its own, NeMo's model takes latents and embeddings.
        params = FluxModelParams(flux_config=config, vae_config=None, clip_params=None, t5_params=None)
        super().__init__(plan, flux_params=params)
        self.configure_scheduler()

    def network(self, vp_stage: int | None) -> nn.Module:
        network = self.config.configure_model()
        use_megatrons_fp8_context(network)
        return network

    def encoders(self, pipeline: Pipeline) -> Encode:
        vae = pipeline.image_vae(LATENT_CHANNELS)
        clip = pipeline.clip("text_encoder", CLIPTextModel, self.config.vec_in_dim)
        t5 = pipeline.t5("text_encoder_2", T5EncoderModel, self.config.context_dim)
        clip_tokenizer, t5_tokenizer = pipeline.tokenizer("tokenizer"), pipeline.tokenizer("tokenizer_2")

        def encode(batch: Sample) -> Sample:
            # As in FLUX's own pipeline, neither encoder gets an attention mask.
            clip_ids = tokenize(clip_tokenizer, batch["caption"], CLIP_TOKENS)["input_ids"]
            t5_ids = tokenize(t5_tokenizer, batch["caption"], self.plan.data.text_length)["input_ids"]
            return {
                "latents": image_latents(vae, batch["pixels"]),
                "prompt_embeds": t5(t5_ids).last_hidden_state,
                "pooled_prompt_embeds": clip(clip_ids).pooler_output,
            }

        return encode

    def forward_step(self, batch: Sample) -> Tensor:
        self.noise_seeds = batch["seed"].tolist()
        text = batch["prompt_embeds"]
        text_ids = torch.zeros(*text.shape[:2], 3, device=text.device)
        return MegatronFluxModel.forward_step(self, batch | {"text_ids": text_ids})

    def prepare_image_latent(self, latents: Tensor) -> tuple[Tensor | None, ...]:
        prepared = []
        for sample, seed in zip(latents.split(1), self.noise_seeds, strict=True):
            with seeded(seed, latents.device):
                # Noise is drawn in memory order, which a VAE's output changes with the size of the batch.
                prepared.append(super().prepare_image_latent(sample.contiguous()))
        return tuple(
            None if pieces[0] is None else torch.cat(pieces, axis)
            for pieces, axis in zip(zip(*prepared, strict=True), BATCH_AXES, strict=True)
        )

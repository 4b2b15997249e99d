"""NeMo's FLUX and its flow-matching loss, with each sample's noise drawn from that sample's seed."""

from functools import partial

import torch
from einops import rearrange
from nemo.collections.diffusion.models.flux.model import FluxConfig, FluxModelParams, MegatronFluxModel
from torch import Tensor, nn
from transformers import CLIPTextModel, T5EncoderModel

from recipes.backend.data.encoders import CLIP_TOKENS, Pipeline, image_latents, tokenize
from recipes.backend.data.module import Sample
from recipes.backend.kernels.attention import gathered
from recipes.backend.models.base import shared_config
from recipes.backend.models.denoiser import DenoiserModel, Encode, latents_of
from recipes.backend.patches.nemo import use_megatrons_fp8_context
from recipes.backend.transforms.context_parallel import split_inputs
from recipes.models.denoiser import REFERENCES
from recipes.models.flux import LATENT_CHANNELS, Flux
from recipes.spec.data import Captioned
from recipes.spec.plan import Plan

INPUT_LAYERS = ("img_embed", "txt_embed", ".in_layer")  # their inputs come in fp32, which keeps timesteps exact


def tanh_gelu(x: Tensor) -> Tensor:
    """GELU's tanh approximation, in one kernel. NeMo's is written out, and keeps seven tensors for backward."""
    return nn.functional.gelu(x, approximate="tanh")


def patch_positions(latents: Tensor) -> Tensor:
    """Zero, the row and the column of each patch of latents."""
    counts = (1, *(side // 2 for side in latents.shape[2:]))
    return torch.cartesian_prod(*(torch.arange(count, device=latents.device) for count in counts)).float()


class FluxModel(DenoiserModel, MegatronFluxModel):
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
            guidance_scale=plan.data.guidance,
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
        if self.plan.parallelism.cp > 1:
            split_inputs(network, {"img": 0, "txt": 0, "img_ids": 1, "txt_ids": 1})
            network.register_forward_hook(lambda _, __, output: gathered(output))
        # NeMo relies on autocast for this, which on a GPU would also make every norm keep an fp32 copy.
        for name, layer in network.named_modules():
            if name.endswith(INPUT_LAYERS):
                layer.register_forward_pre_hook(lambda layer, inputs: inputs[0].to(layer.weight.dtype))
        return network

    def tune(self, network: nn.Module) -> None:
        """diffusers has one layer for these two. With one second matrix, their adapters are one of the same rank."""
        for block in () if self.plan.tuning.lora_split_output else network.single_blocks:
            first, second = block.self_attention.linear_proj, block.mlp.linear_fc2
            if hasattr(first, "adapter") and hasattr(second, "adapter"):
                second.adapter.linear_out = first.adapter.linear_out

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
                **latents_of(batch, partial(image_latents, vae)),
                "prompt_embeds": t5(t5_ids).last_hidden_state,
                "pooled_prompt_embeds": clip(clip_ids).pooler_output,
            }

        return encode

    def draw(self, seed: int, shape: tuple[int, ...]) -> Sample:
        """NeMo's draws, in its order: the noise, and then a place among the scheduler's timesteps."""
        generator = torch.Generator().manual_seed(seed)
        noise, level = (torch.randn(each, generator=generator) for each in (shape, 1))
        steps = self.scheduler.num_train_timesteps
        place = (self.share(level) * steps).long().clamp(max=steps - 1)
        sigma = self.shifted(self.scheduler.sigmas[place])
        return {"noise": noise, "timestep": sigma * steps, "sigma": sigma}

    def arranged(self, latents: Tensor) -> Tensor:
        return rearrange(latents, "b c (h y) (w x) -> b (h w) (c y x)", y=2, x=2)

    def forward_step(self, batch: Sample) -> Tensor:
        """Flow matching, as in NeMo's own step. That one draws as it goes, and reads each timestep on the host."""
        latents, text, count = batch["latents"], batch["prompt_embeds"], len(batch["latents"])
        clean, noise = (self.arranged(each).transpose(0, 1).contiguous() for each in (latents, batch["noise"]))
        image, places = (1 - batch["sigma"]) * clean + batch["sigma"] * noise, patch_positions(latents)
        if REFERENCES in batch:  # its positions have a 1 on their first axis
            image = torch.cat([image, self.arranged(batch[REFERENCES][:, 0]).transpose(0, 1)])
            places = torch.cat([places, torch.cat([places[:, :1] + 1, places[:, 1:]], dim=1)])
        predicted = self(
            img=image,
            txt=text.transpose(0, 1),
            y=batch["pooled_prompt_embeds"],
            timesteps=batch["timestep"].flatten() / 1000,
            img_ids=places.expand(count, -1, -1),
            txt_ids=latents.new_zeros(*text.shape[:2], 3),
            guidance=latents.new_full((count,), self.config.guidance_scale) if self.config.guidance_embed else None,
        )
        return self.loss(predicted[: len(clean)].transpose(0, 1), (noise - clean).transpose(0, 1), batch)

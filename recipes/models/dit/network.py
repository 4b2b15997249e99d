"""NeMo's DiT and its EDM loss, mended for the pinned Megatron and diffusers."""

from typing import Any

import torch
from diffusers.models.embeddings import TimestepEmbedding, get_3d_sincos_pos_embed
from einops import rearrange
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.attention import CrossAttention, CrossAttentionSubmodules
from megatron.core.transformer.spec_utils import build_module
from nemo.collections.diffusion.models.dit import dit_layer_spec
from nemo.collections.diffusion.models.dit.dit_model import DiTCrossAttentionModel
from nemo.collections.diffusion.models.model import DiTConfig
from nemo.collections.diffusion.sampler.edm.edm_pipeline import EDMPipeline
from torch import Tensor, nn
from torch.nn.functional import pad

from recipes.backend.data.module import Sample
from recipes.backend.device import dtype_of
from recipes.backend.models.base import shared_config
from recipes.backend.models.video import VideoModel
from recipes.backend.transforms.context_parallel import own_part
from recipes.models.dit import Dit
from recipes.spec.data import CaptionedClips
from recipes.spec.plan import Plan


class Block(dit_layer_spec.DiTLayerWithAdaLN):
    """NeMo's block, changed to ignore the arguments that Megatron has added since, and to take text of any width."""

    def __init__(self, config: TransformerConfig, submodules: Any, layer_number: int, **newer: Any) -> None:
        super().__init__(config, submodules, layer_number)
        self.cross_attention.linear_kv = build_module(
            submodules.cross_attention.submodules.linear_kv,
            config.crossattn_emb_size,
            2 * config.hidden_size,
            config=self.cross_attention.config,
            init_method=config.init_method,
            gather_output=False,
            bias=False,
            skip_bias_add=False,
            is_expert=False,
        )

    def forward(self, hidden_states: Tensor, attention_mask: Tensor, context: Tensor, **newer: Any) -> Any:
        return super().forward(hidden_states, attention_mask, context)


def _block_spec(attn_mask_type: Any) -> ModuleSpec:
    """The spec of `Block`.

    NeMo's own spec for this block asks for norms in cross-attention, which Megatron no longer takes.
    """
    parts = dit_layer_spec.get_official_dit_adaln_block_with_transformer_engine_spec().submodules
    attention = parts.full_self_attention.submodules
    attention.q_layernorm = attention.k_layernorm = dit_layer_spec.RMSNorm
    column = attention.linear_qkv
    cross = CrossAttentionSubmodules(column, column, attention.core_attention, attention.linear_proj)
    parts.cross_attention = ModuleSpec(CrossAttention, {"attn_mask_type": attn_mask_type}, cross)
    return ModuleSpec(Block, submodules=parts)


class Positions(nn.Module):
    """NeMo's sinusoidal position table, as a buffer. NeMo makes it through a call that diffusers no longer accepts."""

    def __init__(self, config: TransformerConfig, t: int, h: int, w: int, **unused: Any) -> None:
        super().__init__()
        table = get_3d_sincos_pos_embed(config.hidden_size, (w, h), t, output_type="pt")
        self.register_buffer("table", table.unflatten(1, (h, w)).float(), persistent=False)


class Network(DiTCrossAttentionModel):
    def forward(self, x: Tensor, timesteps: Tensor, crossattn_emb: Tensor, grid: list[int]) -> Tensor:
        """NeMo's own pass, without its casts to bf16, which it makes whatever the type of the weights."""

        def embed(embedder: nn.Sequential, values: Tensor) -> Tensor:
            sines, mlp = embedder
            return TimestepEmbedding.forward(mlp, sines(values).to(x.dtype))

        rate = embed(self.fps_embedder, torch.full_like(timesteps, Dit.frame_rate))
        condition = embed(self.t_embedder, timesteps) + pad(rate, (0, self.config.hidden_size - rate.shape[1]))
        tokens = self.x_embedder(x) + own_part(
            self.pos_embedder.table[: grid[0], : grid[1], : grid[2]].flatten(0, 2), dim=0
        )
        tokens, text = (tensor.transpose(0, 1).contiguous() for tensor in (tokens, crossattn_emb))
        # NeMo's blocks take the condition in place of a mask.
        tokens = self.decoder(hidden_states=tokens, attention_mask=self.affline_norm(condition), context=text)
        return self.final_layer_linear(tokens).transpose(0, 1)


class DitModel(VideoModel):
    plan: Plan[Dit, CaptionedClips]

    def __init__(self, plan: Plan[Dit, CaptionedClips]) -> None:
        super().__init__(plan)
        dit = plan.architecture
        self.config = DiTConfig(
            num_layers=dit.layers,
            hidden_size=dit.hidden,
            num_attention_heads=dit.heads,
            crossattn_emb_size=dit.text_size,
            qk_layernorm=True,  # it always has these norms; Megatron sums their gradients under TP only if told
            use_cpu_initialization=True,  # whole matrices are drawn and then split, the same for any TP
            **shared_config(plan),
        )

    def network(self, vp_stage: int | None) -> nn.Module:
        frames, rows, columns = map(max, zip(*self.plan.architecture.grids(self.plan.data), strict=True))
        return Network(
            self.config,
            max_frames=frames,
            max_img_h=2 * rows,
            max_img_w=2 * columns,
            patch_spatial=2,
            transformer_decoder_layer_spec=_block_spec,
            pos_embedder=Positions,
        )

    def arranged(self, latents: Tensor) -> Tensor:
        return own_part(rearrange(latents, "b c t (h y) (w x) -> b (t h w) (y x c)", y=2, x=2), dim=1)

    def forward_step(self, batch: Sample) -> Tensor:
        edm = EDMPipeline(net=self, sigma_data=self.config.sigma_data)
        edm.tensor_kwargs = {"device": batch["latents"].device, "dtype": torch.float32}
        noise, level = batch["noise"], batch["level"]
        clean, noise = map(self.arranged, (batch["latents"] * edm.sigma_data, noise))
        sigma = (edm.p_mean + edm.p_std * level).exp()
        condition = {
            "crossattn_emb": batch["prompt_embeds"].to(dtype_of(self.plan)),
            "grid": [batch["latents"].shape[2], *(side // 2 for side in batch["latents"].shape[3:])],
        }
        outputs, _, losses = edm.compute_loss_with_epsilon_and_sigma(batch, clean, clean, condition, noise, sigma)
        if self.own_loss:
            return self.loss(outputs["model_pred"]["x0_pred"], clean, batch)
        return self.masked(losses, batch).mean()

    def forward(self, x: Tensor, **inputs: Any) -> Tensor:
        return self.module(x=x.to(dtype_of(self.plan)), **inputs)

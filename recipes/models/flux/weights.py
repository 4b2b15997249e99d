"""diffusers' FLUX."""

from typing import Any

from diffusers import FlowMatchEulerDiscreteScheduler, FluxKontextPipeline, FluxPipeline, FluxTransformer2DModel
from torch import Tensor, nn
from transformers import CLIPTextModel, T5EncoderModel

from recipes.backend.data.encoders import CLIP_TOKENS
from recipes.backend.hf.denoiser import PublishedDenoiser
from recipes.backend.hf.links import Link, Links, layer, layers, qkv
from recipes.models.flux import HEAD_SIZE, LATENT_CHANNELS, Flux
from recipes.spec.data import Captioned
from recipes.spec.plan import Plan

CONDITIONS = {
    "timestep": "timestep_embedding.time_embedder",
    "text": "vector_embedding",
    "guidance": "guidance_embedding",
}
OUTER = {"x_embedder": "img_embed", "context_embedder": "txt_embed", "proj_out": "proj_out"}
OUTER["norm_out.linear"] = "norm_out.adaLN_modulation.1"
NORMS = {"attn.norm_q": "self_attention.q_layernorm", "attn.norm_k": "self_attention.k_layernorm"}
JOINT = NORMS | {
    "norm1.linear": "adaln.adaLN_modulation.1",
    "norm1_context.linear": "adaln_context.adaLN_modulation.1",
    "attn.norm_added_q": "self_attention.added_q_layernorm",
    "attn.norm_added_k": "self_attention.added_k_layernorm",
    "attn.to_out.0": "self_attention.linear_proj",
    "attn.to_add_out": "self_attention.added_linear_proj",
    "ff.net.0.proj": "mlp.linear_fc1",
    "ff.net.2": "mlp.linear_fc2",
    "ff_context.net.0.proj": "context_mlp.linear_fc1",
    "ff_context.net.2": "context_mlp.linear_fc2",
}
SINGLE = NORMS | {"norm.linear": "adaln.adaLN_modulation.1", "proj_mlp": "mlp.linear_fc1"}
# The names of a block's layers in Black Forest Labs' code.
MAKERS = {
    "transformer_blocks": (
        "double_blocks",
        dict.fromkeys((f"attn.to_{letter}" for letter in "qkv"), "img_attn.qkv")
        | dict.fromkeys((f"attn.add_{letter}_proj" for letter in "qkv"), "txt_attn.qkv")
        | {"attn.to_out.0": "img_attn.proj", "attn.to_add_out": "txt_attn.proj"}
        | {"ff.net.0.proj": "img_mlp.0", "ff.net.2": "img_mlp.2", "norm1.linear": "img_mod.lin"}
        | {
            "ff_context.net.0.proj": "txt_mlp.0",
            "ff_context.net.2": "txt_mlp.2",
            "norm1_context.linear": "txt_mod.lin",
        },
    ),
    "single_transformer_blocks": (
        "single_blocks",
        dict.fromkeys(("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"), "linear1")
        | {"proj_out": "linear2", "norm.linear": "modulation.lin"},
    ),
}


class PublishedFlux(PublishedDenoiser):
    plan: Plan[Flux, Captioned]
    network = FluxTransformer2DModel

    def links(self) -> Links:
        flux = self.plan.architecture
        heads, h = (flux.heads, flux.heads, HEAD_SIZE), flux.hidden
        yield from layers("", "denoiser.", OUTER)
        for theirs, ours in CONDITIONS.items():
            yield from layer(f"time_text_embed.{theirs}_embedder.linear_1", f"denoiser.{ours}.in_layer")
            yield from layer(f"time_text_embed.{theirs}_embedder.linear_2", f"denoiser.{ours}.out_layer")
        for index in range(flux.joint_blocks):
            theirs, ours = f"transformer_blocks.{index}.", f"denoiser.double_blocks.{index}."
            yield from layers(theirs, ours, JOINT)
            yield from qkv(theirs + "attn.to_{}", ours + "self_attention.linear_qkv", *heads)
            yield from qkv(theirs + "attn.add_{}_proj", ours + "self_attention.added_linear_qkv", *heads)
        for index in range(flux.single_blocks):
            theirs, ours = f"single_transformer_blocks.{index}.", f"denoiser.single_blocks.{index}."
            yield from layers(theirs, ours, SINGLE)
            yield from qkv(theirs + "attn.to_{}", ours + "self_attention.linear_qkv", *heads)
            # diffusers projects the outputs of attention and of the MLP in one layer.
            yield Link(theirs + "proj_out.weight", ours + "self_attention.linear_proj.weight", view=lambda t: t[:, :h])
            yield Link(theirs + "proj_out.weight", ours + "mlp.linear_fc2.weight", view=lambda t: t[:, h:])
            yield Link(theirs + "proj_out.bias", ours + "mlp.linear_fc2.bias")

    def kohya_name(self, layer: str) -> str:
        kind, index, own = layer.split(".", 2)
        blocks, names = MAKERS[kind]
        return f"{blocks}.{index}.{names[own]}"

    def pipeline(self, network: nn.Module, encoders: Any) -> Any:
        flux, clip_tokenizer = self.plan.architecture, encoders.tokenizer("tokenizer")
        clip_tokenizer.model_max_length = CLIP_TOKENS
        return (FluxKontextPipeline if self.plan.data.references else FluxPipeline)(
            self.scheduler(FlowMatchEulerDiscreteScheduler()),
            encoders.image_vae(LATENT_CHANNELS),
            encoders.clip("text_encoder", CLIPTextModel, flux.clip_size),
            clip_tokenizer,
            encoders.t5("text_encoder_2", T5EncoderModel, flux.t5_size),
            encoders.tokenizer("tokenizer_2"),
            network,
        )

    def predict(self, model: nn.Module, **inputs: Any) -> Tensor:
        predicted = model(
            img=inputs["hidden_states"].transpose(0, 1),
            txt=inputs["encoder_hidden_states"].transpose(0, 1),
            y=inputs["pooled_projections"],
            timesteps=inputs["timestep"],
            img_ids=inputs["img_ids"][None].float(),
            txt_ids=inputs["txt_ids"][None].float(),
            guidance=inputs["guidance"],
        )
        return predicted.transpose(0, 1)

    def sampling(self) -> dict[str, Any]:
        steps = 28 if self.plan.architecture.guidance else 4  # schnell is distilled to four
        data = self.plan.data
        own_size = {"max_area": data.height * data.width, "_auto_resize": False} if data.references else {}
        return {"max_sequence_length": data.text_length, "num_inference_steps": steps, **own_size}

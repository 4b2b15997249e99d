"""FLUX.1: a flow-matching transformer for images, with joint image-text blocks and then single-stream blocks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from recipes.models.denoiser import T5_XXL, TIME_FEATURES, Denoiser, EncoderSizes, image_features, text_and_image_tokens
from recipes.spec.architecture import Adapted, Part, Published, Weights, linear
from recipes.spec.data import Captioned
from recipes.spec.features.parallelism import Parallelism
from recipes.spec.work import Work

HEAD_SIZE = 128  # fixed by the axes of NeMo's rotary embedding, 16 + 56 + 56
LATENT_CHANNELS = 16
PATCH_VALUES = LATENT_CHANNELS * 2 * 2
PUBLISHED_NAMES = {
    "joint_blocks": "num_layers",
    "single_blocks": "num_single_layers",
    "heads": "num_attention_heads",
    "t5_size": "joint_attention_dim",
    "clip_size": "pooled_projection_dim",
    "guidance": "guidance_embeds",
}


@dataclass(frozen=True)
class Flux(Denoiser):
    joint_blocks: int = 19
    single_blocks: int = 38
    heads: int = 24
    t5_size: int = 4096
    clip_size: int = 768
    guidance: bool = True

    caption_tokenizer = "tokenizer_2"
    adapter_loader = "FluxLoraLoaderMixin"
    adaptable: ClassVar = {
        "attention": ("to_[qkv]", "add_[qkv]_proj", "to_out.0", "to_add_out"),
        "mlp": ("net.0.proj|proj_mlp", "net.2"),
        "modulation": ("norm1?.linear", "norm1_context.linear"),
    }
    backend = "recipes.models.flux.network:FluxModel"
    pipeline = "Flux(Img2Img|Inpaint)?Pipeline"
    relatives: ClassVar = {"kontext": "FLUX Kontext, which edits a reference image"}
    offers = frozenset({"fp8", "flow_shift", "timesteps", "guidance", "lora_split_output"})
    encoders = EncoderSizes(4_885_000_000, 84_000_000, **T5_XXL)  # T5-XXL's encoder and CLIP-L
    unsupported: ClassVar = {
        "pp": "NeMo's FLUX has no pipeline stages",
        "sequence_parallel": "NeMo's FLUX does not split its sequence among tensor parallel ranks",
    }

    @property
    def hidden(self) -> int:
        return self.heads * HEAD_SIZE

    def weights(self) -> tuple[Weights, ...]:
        h = self.hidden
        conditions = [TIME_FEATURES, self.clip_size] + ([TIME_FEATURES] if self.guidance else [])
        inputs = (
            linear(PATCH_VALUES, h) + linear(self.t5_size, h) + sum(linear(n, h) + linear(h, h) for n in conditions)
        )
        # Attention and an MLP, without the biases of their second layers, which tensor parallelism does not split.
        stream = linear(h, 3 * h) + h * h + linear(h, 4 * h) + 4 * h * h
        attention, mlp = (h + 3 * h) + (h + h), 2 * (h + 4 * h)
        norms = 2 * HEAD_SIZE
        return (
            Weights("embeddings", "denoiser", whole=inputs),
            Weights(
                "joint blocks",
                "denoiser",
                whole=2 * (2 * h + norms),
                split=2 * (stream + linear(h, 6 * h)),
                blocks=self.joint_blocks,
                adapted=Adapted(2 * attention, 2 * mlp, 2 * (h + 6 * h)),
                separate=Adapted(2 * 2 * h),
            ),
            Weights(
                "single blocks",
                "denoiser",
                whole=h + norms,
                split=stream + linear(h, 3 * h),
                blocks=self.single_blocks,
                adapted=Adapted(attention, mlp, h + 3 * h),
                separate=Adapted(2 * h),
                shared=h,
            ),
            Weights("output", "denoiser", whole=linear(h, 2 * h) + linear(h, PATCH_VALUES)),
        )

    def count_work(self, data: Captioned, work: Mapping[str, Work]) -> None:
        cp = work["output"].layout.cp
        h, patches, words = (
            self.hidden,
            (1 + data.references) * data.height * data.width / 16**2 / cp,
            data.text_length / cp,
        )
        work["embeddings"].linear(patches, PATCH_VALUES, h, on_data=True)
        work["embeddings"].linear(words, self.t5_size, h, on_data=True)
        self._block(work["joint blocks"], patches + words, joint=True)
        self._block(work["single blocks"], patches + words, joint=False)
        work["output"].keep(2 * patches * h)
        work["output"].linear(patches, h, PATCH_VALUES)

    def _block(self, work: Work, tokens: float, joint: bool) -> None:
        """Count a block's work.

        A joint block runs attention and then its MLP. A single one runs them side by side, on one input.
        """
        h, part = self.hidden, self.hidden / work.layout.tp
        norms, mlp_input = (2, tokens * h) if joint else (1, 0)
        work.stream = tokens * h
        work.linear(norms, h, 3 * norms * part)
        # A norm's input, what its gate weighs, and its output unless that is compiled.
        work.keep(norms * (2 if work.compiled else 3) * tokens * h)
        work.linear(tokens, h, 3 * part, adapters=3 if work.separate else 1)
        work.rms_norm(2 * tokens * part)
        work.keep(tokens * (4 if joint or work.fused or work.compiled else 6) * part)
        work.keep(0 if work.compiled else tokens * 4 * HEAD_SIZE)  # the rotary embedding's sines and cosines
        work.keys = 2 * tokens * work.layout.cp * part
        work.attention(tokens, tokens * work.layout.cp, part)
        work.keep(work.keys - 2 * tokens * part)  # the other ranks' keys and values
        work.linear(tokens, part, h, keeps=0)
        with work.inside("mlp", inputs=mlp_input):
            work.linear(tokens, h, 4 * part, keeps=mlp_input)
            work.keep(tokens * 4 * part)  # GELU's input
            work.linear(tokens, 4 * part, h)

    def published(self) -> Published:
        config = {
            "_class_name": "FluxTransformer2DModel",
            **{key: getattr(self, name) for name, key in PUBLISHED_NAMES.items()},
            "attention_head_dim": HEAD_SIZE,
            "axes_dims_rope": [16, 56, 56],
            "in_channels": PATCH_VALUES,
        }
        return Published(
            "recipes.models.flux.weights:PublishedFlux", config, "transformer", derived={"out_channels": PATCH_VALUES}
        )

    def following(self, config: Mapping[str, Any]) -> Self:
        return replace(self, **{name: config[key] for name, key in PUBLISHED_NAMES.items()})

    def parts_of(self, layer: str) -> list[Part]:
        if layer.endswith(".proj_out"):  # of a single block, where it takes the outputs of attention and of the MLP
            return [Part(layer, "attention"), Part(layer, "mlp")]
        return super().parts_of(layer)

    def split_tokens(self, data: Captioned) -> list[int]:
        return text_and_image_tokens(self, data)

    def split_dimensions(self) -> dict[str, int]:
        return {"attention heads": self.heads}

    def fp8_sides(self, data: Captioned, layout: Parallelism) -> dict[str, int]:
        images = {f"the patches of {h} x {w} pixels": h * w // 16**2 for h, w in self.sizes(data)}
        return {"--text-length": data.text_length, **images}

    def feature_shapes(self, data: Captioned) -> dict[str, tuple[int, ...]]:
        latents = LATENT_CHANNELS, data.height // 8, data.width // 8
        return image_features(data, latents, self.t5_size) | {"pooled_prompt_embeds": (self.clip_size,)}

    def encoder_sizes(self) -> dict[tuple[str, str], int]:
        return {
            ("vae", "latent_channels"): LATENT_CHANNELS,
            ("text_encoder", "hidden_size"): self.clip_size,
            ("text_encoder_2", "d_model"): self.t5_size,
        }


@dataclass(frozen=True)
class FluxKontext(Flux):
    """The same network. The latents of the image to edit follow the noised ones, and are never noised."""

    pipeline = "FluxKontextPipeline"
    relatives: ClassVar = {}
    offers = Flux.offers | {"references", "control_data"}
    most_references = 1

"""FLUX.2: joint and then single-stream blocks, which all share one modulation. It also edits images."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from recipes.models.denoiser import QWEN3_4B, TIME_FEATURES, EncoderSizes, image_features
from recipes.models.image_transformer import STREAMS, Group, ImageTransformer, Linear
from recipes.spec.data import Captioned

PATCH_VALUES = 128  # 32 channels, 2 x 2
STATES = 3  # a caption's embeddings are the hidden states of so many layers, side by side


@dataclass(frozen=True)
class Flux2(ImageTransformer):
    joint_blocks: int = 8
    single_blocks: int = 48
    heads: int = 48
    text_size: int = 15360
    guidance: bool = True
    head_size: int = 128
    axes: tuple[int, ...] = (32, 32, 32, 32)  # how positions share a head

    adapter = "recipes.models.flux2.adapter:Flux2Adapter"
    class_name, pipeline = "Flux2Transformer2DModel", "Flux2Pipeline"
    adapter_loader = "Flux2LoraLoaderMixin"
    published_names: ClassVar = {
        "joint_blocks": "num_layers",
        "single_blocks": "num_single_layers",
        "heads": "num_attention_heads",
        "text_size": "joint_attention_dim",
        "guidance": "guidance_embeds",
        "head_size": "attention_head_dim",
        "axes": "axes_dims_rope",
    }
    adaptable: ClassVar = {
        "attention": (
            "to_q",
            "to_k",
            "to_v",
            "add_q_proj",
            "add_k_proj",
            "add_v_proj",
            r"to_out(\.0)?",
            "to_add_out",
            "to_qkv_mlp_proj",
        ),
        "mlp": ("linear_in", "linear_out"),
    }
    offers = ImageTransformer.offers | {"guidance", "references", "control_data"}
    encoders = EncoderSizes(24_011_000_000, 84_000_000, blocks=40, block=555_760_000)  # Mistral Small 3.2
    processors: ClassVar[tuple[str, ...]] = ("tokenizer",)

    @property
    def hidden(self) -> int:
        return self.heads * self.head_size

    def flaws(self) -> Iterator[str]:
        if len(self.axes) != 4 or sum(self.axes) != self.head_size:
            yield f"axes must be four numbers that add up to head_size, {self.head_size}"

    def layers(self) -> Iterator[Group]:
        h = self.hidden
        conditions = [Linear(TIME_FEATURES, h, "one"), Linear(h, h, "one")] * (1 + self.guidance)
        inputs = Linear(PATCH_VALUES, h, "image"), Linear(self.text_size, h, "text"), Linear(h, 15 * h, "one")
        yield Group("embeddings", 0, (*inputs, *conditions))
        joint: list[Linear] = []
        for tokens in STREAMS:
            joint += [Linear(h, h, tokens, "attention", sharing=3), Linear(h, h, tokens, "attention")]
            joint += [Linear(h, 6 * h, tokens, "mlp"), Linear(3 * h, h, tokens, "mlp")]
        yield Group("joint blocks", self.joint_blocks, tuple(joint), 4 * self.head_size, kept=(12, 5))
        single = Linear(h, 9 * h, "both", "attention"), Linear(4 * h, h, "both", "attention")
        yield Group("single blocks", self.single_blocks, single, 2 * self.head_size, kept=(16, 11))
        yield Group("output", 0, (Linear(h, 2 * h, "one"), Linear(h, PATCH_VALUES, "image")))

    def markup_tokens(self, data: Captioned) -> int:
        return 40 if data.encoders else 0  # with its system message

    def feature_shapes(self, data: Any) -> dict[str, tuple[int, ...]]:
        return image_features(data, (PATCH_VALUES, data.height // 16, data.width // 16), self.text_size)

    def encoder_sizes(self) -> dict[tuple[str, str], Any]:
        return {("vae", "latent_channels"): PATCH_VALUES // 4, ("text_encoder", "model_type"): "mistral3"}


@dataclass(frozen=True)
class Flux2Klein(Flux2):
    """Its text encoder is Qwen3, and its pipeline gives the transformer no guidance."""

    adapter = "recipes.models.flux2.adapter:KleinAdapter"
    pipeline = "Flux2KleinPipeline"
    offers = Flux2.offers - {"guidance"}
    encoders = EncoderSizes(vae=84_000_000, **QWEN3_4B)
    processors = ()

    def markup_tokens(self, data: Captioned) -> int:
        return 12 if data.encoders else 0

    def encoder_sizes(self) -> dict[tuple[str, str], Any]:
        return {
            ("vae", "latent_channels"): PATCH_VALUES // 4,
            ("text_encoder", "hidden_size"): self.text_size // STATES,
        }

"""Qwen-Image: joint blocks alone, with Qwen2.5-VL as the text encoder."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from recipes.models.denoiser import TIME_FEATURES, EncoderSizes
from recipes.models.image_transformer import STREAMS, Group, ImageTransformer, Linear
from recipes.spec.data import Captioned

PATCH_VALUES = 64


@dataclass(frozen=True)
class QwenImage(ImageTransformer):
    blocks: int = 60
    heads: int = 24
    text_size: int = 3584
    head_size: int = 128
    axes: tuple[int, ...] = (16, 56, 56)  # how positions share a head

    adapter = "recipes.models.qwen_image.adapter:QwenImageAdapter"
    class_name, pipeline = "QwenImageTransformer2DModel", "QwenImage(Img2Img|Inpaint)?Pipeline"
    relatives: ClassVar = {"image.?edit": "Qwen-Image-Edit"}
    published_names: ClassVar = {
        "blocks": "num_layers",
        "heads": "num_attention_heads",
        "text_size": "joint_attention_dim",
        "head_size": "attention_head_dim",
        "axes": "axes_dims_rope",
    }
    adapter_loader = "QwenImageLoraLoaderMixin"
    free_keys = frozenset({"pooled_projection_dim"})  # which the published config has, and the class lacks
    size_fields: ClassVar = {"num_layers": "blocks"}
    adaptable: ClassVar = {
        "attention": ("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj", "to_out.0", "to_add_out"),
        "mlp": ("net.0.proj", "net.2"),
    }
    encoders = EncoderSizes(8_292_000_000, 127_000_000, blocks=28, block=233_060_000)

    @property
    def hidden(self) -> int:
        return self.heads * self.head_size

    def flaws(self) -> Iterator[str]:
        if len(self.axes) != 3 or sum(self.axes) != self.head_size:
            yield f"axes must be three numbers that add up to head_size, {self.head_size}"

    def layers(self) -> Iterator[Group]:
        h, linear = self.hidden, partial(Linear, bias=True)
        inputs = linear(PATCH_VALUES, h, "image"), linear(self.text_size, h, "text")
        yield Group("embeddings", 0, (*inputs, linear(TIME_FEATURES, h, "one"), linear(h, h, "one")), self.text_size)
        joint = []
        for tokens in STREAMS:
            joint += [
                linear(h, 6 * h, "one"),
                linear(h, h, tokens, "attention", sharing=3),
                linear(h, h, tokens, "attention"),
            ]
            joint += [linear(h, 4 * h, tokens, "mlp"), linear(4 * h, h, tokens, "mlp")]
        yield Group("blocks", self.blocks, tuple(joint), 4 * self.head_size, kept=(14, 6))
        yield Group("output", 0, (linear(h, 2 * h, "one"), linear(h, PATCH_VALUES, "image")))

    def markup_tokens(self, data: Captioned) -> int:
        return 5 + 205 * data.references if data.encoders else 0  # the text encoder sees each image too

    def encoding_bytes(self, data: Captioned) -> int:
        return 4_000 * data.height * data.width

    def decoding_bytes(self, data: Captioned) -> int:
        return 6_920 * data.height * data.width  # its VAE is Wan's

    def encoder_sizes(self) -> dict[tuple[str, str], Any]:
        return {("vae", "z_dim"): PATCH_VALUES // 4, ("text_encoder", "model_type"): "qwen2_5_vl"}


@dataclass(frozen=True)
class QwenImageEdit(QwenImage):
    """The releases from 2509 on, which take several images."""

    clean_references: bool = False  # whether the blocks are told that those have no noise, as in 2511

    adapter = "recipes.models.qwen_image.adapter:QwenImageEditAdapter"
    pipeline = "QwenImageEditPlusPipeline"
    relatives: ClassVar = {}
    published_names: ClassVar = QwenImage.published_names | {"clean_references": "zero_cond_t"}
    offers = QwenImage.offers | {"references", "control_data"}
    processors = ("processor",)
    pixel_multiple = 32
    least_references = 1

"""Z-Image: one stream of blocks, after a few that refine the image and the caption apart."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from recipes.models.denoiser import QWEN3_4B, TIME_FEATURES, EncoderSizes
from recipes.models.image_transformer import Group, ImageTransformer, Linear, Tokens
from recipes.spec.data import Captioned

PATCH_VALUES = 64
TOKEN_MULTIPLE = 32  # it pads the image and the caption to this


@dataclass(frozen=True)
class ZImage(ImageTransformer):
    blocks: int = 30
    refiners: int = 2
    size: int = 3840
    heads: int = 30
    text_size: int = 2560
    axes: tuple[int, ...] = (32, 48, 48)  # how positions share a head

    adapter = "recipes.models.z_image.adapter:ZImageAdapter"
    norms_outputs = True
    class_name, pipeline = "ZImageTransformer2DModel", "ZImage(Img2Img|Inpaint)?Pipeline"
    published_names: ClassVar = {
        "blocks": "n_layers",
        "refiners": "n_refiner_layers",
        "size": "dim",
        "heads": "n_heads",
        "text_size": "cap_feat_dim",
        "axes": "axes_dims",
    }
    adapter_loader = "ZImageLoraLoaderMixin"
    free_keys = frozenset({"axes_lens", "n_kv_heads"})  # the lengths of its tables; and a number that it does not use
    size_fields: ClassVar = {"num_layers": "blocks", "hidden_size": "size"}
    adaptable: ClassVar = {"attention": ("to_q", "to_k", "to_v", "to_out.0"), "mlp": ("w1", "w2", "w3")}
    encoders = EncoderSizes(vae=84_000_000, **QWEN3_4B)
    varies_with_caption = True

    @property
    def hidden(self) -> int:
        return self.size

    def flaws(self) -> Iterator[str]:
        if len(self.axes) != 3 or sum(self.axes) * self.heads != self.size:
            yield "axes must be three numbers that add up to size / heads"

    def layers(self) -> Iterator[Group]:
        h, ffn, time = self.size, int(self.size / 3 * 8), min(self.size, TIME_FEATURES)

        def block(name: str, count: int, tokens: Tokens) -> Group:
            layers = [Linear(h, h, tokens, "attention", sharing=3), Linear(h, h, tokens, "attention")]
            layers += [Linear(h, ffn, tokens, "mlp", sharing=2), Linear(ffn, h, tokens, "mlp")]
            layers += [] if tokens == "text" else [Linear(time, 4 * h, "one", bias=True)]
            return Group(name, count, tuple(layers), 4 * h + 2 * h // self.heads, tokens, (22, 3.5), tokens == "both")

        inputs = [
            (PATCH_VALUES, h, "image"),
            (self.text_size, h, "text"),
            (TIME_FEATURES, 1024, "one"),
            (1024, time, "one"),
        ]
        yield Group("embeddings", 0, tuple(Linear(*each, bias=True) for each in inputs), self.text_size + 2 * h)  # type: ignore[arg-type]
        yield block("image refiners", self.refiners, "image")
        yield block("caption refiners", self.refiners, "text")
        yield block("blocks", self.blocks, "both")
        yield Group("output", 0, (Linear(time, h, "one", bias=True), Linear(h, PATCH_VALUES, "both", bias=True)))

    def split_tokens(self, data: Captioned) -> list[int]:
        return [TOKEN_MULTIPLE]

    def markup_tokens(self, data: Captioned) -> int:
        return 8 if data.encoders else 0

    def encoder_sizes(self) -> dict[tuple[str, str], Any]:
        return {("vae", "latent_channels"): PATCH_VALUES // 4, ("text_encoder", "hidden_size"): self.text_size}

"""The SDXL UNet."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod
from typing import Any, ClassVar, Self

from recipes.models.denoiser import (
    PLAIN_TORCH,
    TEXT_ENCODER,
    TEXT_TOWER,
    TOWER,
    Denoiser,
    EncoderSizes,
    count_diffusers_attention,
)
from recipes.spec.architecture import Adapted, Part, Published, Weights, indivisible, linear
from recipes.spec.data import CaptionedClips
from recipes.spec.work import Work

CLIP_TOKENS = 77
IMAGE_CHANNELS = 4  # of SDXL's VAE
TEXT_GROUP = "adapters of the text encoders"
FREE_KEYS = frozenset({"sample_size", "upcast_attention"})


def conv(inputs: int, outputs: int) -> int:
    return linear(9 * inputs, outputs)


@dataclass(frozen=True)
class Clips:
    """The text encoders, where LoRA adapts them. The output of the first one's last layer is never used."""

    layers: tuple[int, ...] = (11, 32)  # that are used, of each
    widening: int = 4  # of their MLPs


@dataclass(frozen=True)
class Sdxl(Denoiser):
    channels: tuple[int, ...] = (320, 640, 1280)
    depths: tuple[int, ...] = (0, 2, 10)  # transformer blocks after each resnet of a level
    head_size: int = 64
    clip_sizes: tuple[int, ...] = (768, 1280)
    size_features: int = 256  # for each of the six numbers of the size conditioning
    clips: Clips | None = None

    offers = frozenset({"objective", "zero_snr", "train_text_encoder"})
    scheduler: ClassVar = {
        "num_train_timesteps": (1000,),
        "prediction_type": ("epsilon", "v_prediction"),
        "beta_schedule": ("scaled_linear",),
        "beta_start": (0.00085,),
        "beta_end": (0.012,),
        "trained_betas": (None,),
    }
    backend = "recipes.models.sdxl.network:SdxlModel"
    pipeline = "StableDiffusionXL(Img2Img|Inpaint)?Pipeline"
    unsupported: ClassVar = PLAIN_TORCH
    pixel_multiple = 32
    adapter_loader = "StableDiffusionXLLoraLoaderMixin"
    encoders = EncoderSizes(818_000_000, 84_000_000, blocks=32, block=19_680_000)  # CLIP-L and OpenCLIP bigG

    def published(self) -> Published:
        config = {
            "_class_name": "UNet2DConditionModel",
            "down_block_types": ["CrossAttnDownBlock2D" if depth else "DownBlock2D" for depth in self.depths],
            "up_block_types": ["CrossAttnUpBlock2D" if depth else "UpBlock2D" for depth in reversed(self.depths)],
            "block_out_channels": list(self.channels),
            "transformer_layers_per_block": [depth or 1 for depth in self.depths],
            "attention_head_dim": [width // self.head_size for width in self.channels],  # diffusers means their number
            "cross_attention_dim": sum(self.clip_sizes),
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": self.size_features,
            "projection_class_embeddings_input_dim": 6 * self.size_features + self.clip_sizes[1],
            "act_fn": "silu",
            "norm_num_groups": 32,
            "norm_eps": 1e-5,
        }
        return Published("recipes.models.sdxl.weights:PublishedSdxl", config, "unet", free=FREE_KEYS)

    def following(self, config: Mapping[str, Any]) -> Self:
        channels, features = tuple(config["block_out_channels"]), config["addition_time_embed_dim"]
        levels = zip(config["down_block_types"], config["transformer_layers_per_block"], strict=True)
        pooled = config["projection_class_embeddings_input_dim"] - 6 * features
        return replace(
            self,
            channels=channels,
            depths=tuple(depth if kind.startswith("CrossAttn") else 0 for kind, depth in levels),
            head_size=channels[-1] // config["attention_head_dim"][-1],
            clip_sizes=(config["cross_attention_dim"] - pooled, pooled),
            size_features=features,
        )

    def for_data(self, data: CaptionedClips) -> Self:
        clips = Clips() if data.encoders else Clips((1, 2), 2)
        return replace(self, clips=clips if data.train_text_encoder else None)

    def parts_of(self, layer: str) -> list[Part]:
        if found := re.fullmatch(rf"{TEXT_ENCODER}(_2)?\..*\.\d+\.(self_attn\.\w+_proj|mlp\.fc[12])", layer):
            return [Part(layer, "mlp" if found[2].startswith("mlp") else "attention")]
        return super().parts_of(layer)

    def tower_of(self, layer: str) -> str:
        return TEXT_TOWER if layer.startswith(TEXT_ENCODER) else TOWER

    def _clip_width(self) -> int:
        """The hidden sizes of all the adapted layers of the text encoders, added up."""
        return sum(map(prod, zip(self.clips.layers, self.clip_sizes, strict=True))) if self.clips else 0

    def flaws(self) -> Iterator[str]:
        if len(self.channels) != 3 or not 0 < self.channels[0] < self.channels[1] < self.channels[2]:
            yield "channels must be three rising numbers"
        if len(self.depths) != 3 or not self.depths[-1]:
            yield "depths must be three numbers, and the last above 0"
        if len(self.clip_sizes) != 2 or not all(self.clip_sizes):
            yield "clip_sizes must be two numbers above 0"
        yield from indivisible("size_features", self.size_features, "sines and cosines", 2)
        for width in self.channels:
            yield from indivisible("channels", width, "the groups of a norm", 32)
            yield from indivisible("channels", width, "head_size", self.head_size)

    def _resnets(self) -> Counter[tuple[int, int]]:
        """The number of resnets for each pair of input and output channels."""
        skips, found = [self.channels[0]], []
        for width in self.channels:
            found += [(skips[-1], width), (width, width)]
            skips += [width] * 3  # two resnets and a downsampler
        current = skips.pop()  # the last level has no downsampler
        found += [(current, current)] * 2
        for width in reversed(self.channels):
            for _ in range(3):
                found.append((current + skips.pop(), width))
                current = width
        return Counter(found)

    def _stacks(self, width: int) -> int:
        """Stacks of transformer blocks at a level: two going down, three going up, and one more at the deepest."""
        return 6 if width == self.channels[-1] else 5

    def weights(self) -> tuple[Weights, ...]:
        first, text = self.channels[0], sum(self.clip_sizes)
        time = 4 * first
        loose = conv(4, first) + 2 * first + conv(first, 4)
        loose += sum(linear(n, time) + linear(time, time) for n in (first, 6 * self.size_features + self.clip_sizes[1]))
        loose += sum(conv(upper, upper) + conv(lower, lower) for upper, lower in pairwise(self.channels))
        blocks = []
        for (i, o), count in self._resnets().items():
            each = 2 * (i + o) + conv(i, o) + linear(time, o) + conv(o, o) + (linear(i, o) if i != o else 0)
            blocks.append(Weights(f"resnets from {i} to {o} channels", TOWER, whole=each, blocks=count))
        for h, depth in zip(self.channels, self.depths, strict=True):
            if depth:
                stacks = self._stacks(h)
                loose += stacks * (2 * h + 2 * linear(h, h))
                each = 6 * h + 4 * h * h + 2 * text * h + 2 * linear(h, h) + linear(h, 8 * h) + linear(4 * h, h)
                adapted = Adapted(6 * 2 * h + 2 * (text + h), 9 * h + 5 * h)
                name = f"transformer blocks of {h} channels"
                blocks.append(Weights(name, TOWER, whole=each, blocks=stacks * depth, adapted=adapted))
        unet = Weights("embeddings and projections", TOWER, whole=loose), *blocks
        if not self.clips:
            return unet
        adapted = Adapted(4 * 2 * self._clip_width(), 2 * (1 + self.clips.widening) * self._clip_width())
        return (Weights(TEXT_GROUP, TEXT_TOWER, adapted=adapted), *unet)

    def count_work(self, data: CaptionedClips, work: Mapping[str, Work]) -> None:
        pixels = {width: data.height * data.width // (8 << level) ** 2 for level, width in enumerate(self.channels)}
        loose, first, text = work["embeddings and projections"], self.channels[0], sum(self.clip_sizes)

        def convolve(tally: Work, count: int, inputs: int, outputs: int) -> None:
            # For its norm, for itself, and uncompiled for its activation function; trained or not.
            tally.keep((2 if tally.compiled else 3) * count * inputs)
            tally.linear(count, 9 * inputs, outputs, keeps=0, adapters=0)

        if self.clips:  # the inputs of a layer's norms and adapters, its attention's, and its activation function's
            work[TEXT_GROUP].keep(data.text_length * self._clip_width() * (8 + 3 * self.clips.widening))
        loose.linear(pixels[first], 9 * 4, first, keeps=data.text_length * text, on_data=True)
        convolve(loose, pixels[first], first, 4)
        for upper, lower in pairwise(self.channels):
            loose.linear(pixels[lower], 9 * upper, upper, keeps=pixels[upper] * upper)
            loose.linear(pixels[upper], 9 * lower, lower, keeps=pixels[upper] * lower)
        for i, o in self._resnets():
            resnet = work[f"resnets from {i} to {o} channels"]
            resnet.stream = pixels[o] * i
            convolve(resnet, pixels[o], i, o)
            convolve(resnet, pixels[o], o, o)
            resnet.linear(1, 4 * first, o, adapters=0)
            if i != o:
                resnet.linear(pixels[o], i, o, keeps=0, adapters=0)
        for h in (width for width, depth in zip(self.channels, self.depths, strict=True) if depth):
            tokens, stacks = pixels[h], self._stacks(h)
            loose.keep(stacks * tokens * h)
            loose.linear(2 * stacks * tokens, h, h)
            block = work[f"transformer blocks of {h} channels"]
            block.stream = tokens * h
            block.keep(3 * tokens * h)
            count_diffusers_attention(block, tokens, h, tokens, tokens, h)
            count_diffusers_attention(block, tokens, h, data.text_length, data.text_length, text, on_data=True)
            with block.inside("mlp", inputs=tokens * h):
                block.linear(tokens, h, 8 * h)
                block.keep((8 if block.compiled else 12) * tokens * h)
                block.linear(tokens, 4 * h, h)

    def feature_shapes(self, data: CaptionedClips) -> dict[str, tuple[int, ...]]:
        latents = IMAGE_CHANNELS, data.height // 8, data.width // 8
        if self.clips and data.path:
            return {"latents": latents, "prompt_ids": (len(self.clip_sizes), data.text_length)}
        return {
            "latents": latents,
            "prompt_embeds": (data.text_length, sum(self.clip_sizes)),
            "pooled_prompt_embeds": (self.clip_sizes[1],),
        }

    def encoder_sizes(self) -> dict[tuple[str, str], int]:
        return {
            ("vae", "latent_channels"): IMAGE_CHANNELS,
            ("text_encoder", "hidden_size"): self.clip_sizes[0],
            ("text_encoder_2", "hidden_size"): self.clip_sizes[1],
        }

"""Wan 2.1 and 2.2, transformers for video."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, ClassVar, Self

from recipes.models.denoiser import PLAIN_TORCH, TIME_FEATURES, TOWER, count_diffusers_attention
from recipes.models.video import VideoTransformer
from recipes.spec.architecture import Adapted, Published, Weights, indivisible, linear
from recipes.spec.data import CaptionedClips
from recipes.spec.work import Work

PUBLISHED_NAMES = {
    "layers": "num_layers",
    "heads": "num_attention_heads",
    "head_size": "attention_head_dim",
    "ffn": "ffn_dim",
    "text_size": "text_dim",
}


@dataclass(frozen=True)
class Wan(VideoTransformer):
    ffn: int

    adapter_loader = "WanLoraLoaderMixin"
    offers = frozenset({"flow_shift", "timesteps"})
    backend = "recipes.models.wan.network:WanModel"
    pipeline = "Wan(VideoToVideo)?Pipeline"
    relatives: ClassVar = {r"wan.?2.?2|(high|low).noise|transformer_2|boundary_ratio|expand_timesteps": "Wan 2.2"}
    unsupported: ClassVar = {name: reason for name, reason in PLAIN_TORCH.items() if name != "cp"}

    @property
    def input_channels(self) -> int:
        return self.channels

    def published(self) -> Published:
        config = {key: getattr(self, name) for name, key in PUBLISHED_NAMES.items()}
        config |= {"_class_name": "WanTransformer3DModel", "eps": 1e-6}
        config |= {"in_channels": self.input_channels, "out_channels": self.channels}
        return Published(
            "recipes.models.wan.weights:PublishedWan", config, "transformer", free=frozenset({"rope_max_seq_len"})
        )

    def following(self, config: Mapping[str, Any]) -> Self:
        return replace(self, **{name: config[key] for name, key in PUBLISHED_NAMES.items()})

    def flaws(self) -> Iterator[str]:
        yield from indivisible("head_size", self.head_size, "for its positions", 2)
        if self.head_size < 6:
            yield "head_size must be at least 6, for three axes of positions"

    def weights(self) -> tuple[Weights, ...]:
        h = self.hidden
        conditions = sum(linear(n, h) + linear(h, h) for n in (TIME_FEATURES, self.text_size)) + linear(h, 6 * h)
        # Self- and cross-attention with their query and key norms, one norm, the modulation table and the MLP.
        block = 2 * (4 * linear(h, h) + 2 * h) + 2 * h + 6 * h + linear(h, self.ffn) + linear(self.ffn, h)
        return (
            Weights("embeddings", TOWER, whole=linear(4 * self.input_channels, h) + conditions),
            Weights("blocks", TOWER, whole=block, blocks=self.layers, adapted=Adapted(8 * 2 * h, 2 * (h + self.ffn))),
            Weights("output", TOWER, whole=2 * h + linear(h, 4 * self.channels)),
        )

    def count_work(self, data: CaptionedClips, work: Mapping[str, Work]) -> None:
        embeddings, block, output = work["embeddings"], work["blocks"], work["output"]
        h, words, patches = self.hidden, data.text_length, prod(self.grid(data))
        tokens = patches / block.layout.cp
        embeddings.linear(patches, 4 * self.input_channels, h, on_data=True)
        embeddings.linear(words, self.text_size, h, on_data=True)
        embeddings.linear(words, h, h, keeps=3 * words * h)
        embeddings.linear(1, h, 7 * h)
        block.stream, block.keys = tokens * h, 2 * patches * h
        # Its three norms run in fp32. Only a modulation that is trained needs what it scales.
        if block.compiled:  # which keeps no fp32 copies
            block.keep(tokens * h * (4 if block.trained else 3))
        else:
            block.keep(tokens * h * (6 if block.trained else 3), fp32=True)
            block.keep(tokens * h if block.trained else 0)
        count_diffusers_attention(block, tokens, h, tokens, patches, h, norms=True)
        count_diffusers_attention(block, tokens, h, words, words, h, on_data=not embeddings.trained, norms=True)
        with block.inside("mlp", inputs=tokens * h):
            block.linear(tokens, h, self.ffn)
            block.keep(tokens * self.ffn)
            block.linear(tokens, self.ffn, h)
        output.keep(tokens * h * (2 if output.trained else 1), fp32=True)
        output.linear(tokens, h, 4 * self.channels)

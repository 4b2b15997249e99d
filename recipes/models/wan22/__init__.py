"""Wan 2.2: a 5B model on a stronger VAE, and 14B models with one expert for high noise and one for low."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from recipes.models.denoiser import REFERENCES, T5_XXL, EncoderSizes
from recipes.models.video import FRAME_STRIDE
from recipes.models.wan import Wan
from recipes.spec.architecture import Published, Weights
from recipes.spec.data import Captioned, CaptionedClips
from recipes.spec.work import Work

WEIGHTS = "recipes.models.wan22.weights"
EXPERTS = ("transformer", "transformer_2")  # for high noise, and for low


@dataclass(frozen=True)
class Wan5B(Wan):
    """Under --references 1, a clip's first frame is given without noise, and the model learns to go on from it."""

    backend = "recipes.models.wan22.network:Wan5BModel"
    pipeline = "Wan(ImageToVideo)?Pipeline"
    relatives: ClassVar = {}
    offers = Wan.offers | {"references"}
    most_references = 1
    channels, pixel_multiple, frame_rate = 48, 32, 24
    encoders = EncoderSizes(5_681_000_000, 705_000_000, **T5_XXL)

    def published(self) -> Published:
        return replace(super().published(), backend=f"{WEIGHTS}:PublishedWan5B")

    def count_work(self, data: CaptionedClips, work: Mapping[str, Work]) -> None:
        super().count_work(data, work)
        if data.references:  # each token then has a time of its own, and six modulations in fp32
            work["blocks"].keep(work["blocks"].stream * (4 if work["blocks"].trained else 0), fp32=True)
            work["embeddings"].keep(work["blocks"].stream * 6)

    def decoding_bytes(self, data: Captioned) -> int:
        return super().decoding_bytes(data) * 5 // 4


@dataclass(frozen=True)
class WanExperts(Wan):
    """Every sample trains both experts, each at a time of its own range."""

    boundary: float = 0.875  # the share of noise at which the second takes over

    backend = "recipes.models.wan22.network:WanExpertsModel"
    pipeline = "WanPipeline"
    relatives: ClassVar = {}

    def published(self) -> Published:
        return replace(super().published(), backend=f"{WEIGHTS}:PublishedWanExperts", parts=EXPERTS)

    def following(self, config: Mapping[str, Any]) -> Self:
        return replace(super().following(config), boundary=config.get("boundary_ratio") or self.boundary)

    def pipeline_settings(self) -> dict[str, Any]:
        return {"boundary_ratio": self.boundary}

    def weights(self) -> tuple[Weights, ...]:
        one = super().weights()
        return tuple(replace(group, name=f"{group.name} of {expert}") for expert in EXPERTS for group in one)

    def count_work(self, data: CaptionedClips, work: Mapping[str, Work]) -> None:
        for expert in EXPERTS:
            own = {name.removesuffix(f" of {expert}"): each for name, each in work.items() if name.endswith(expert)}
            super().count_work(data, own)


@dataclass(frozen=True)
class WanImageExperts(WanExperts):
    """Image to video. Beside the noised latents, it takes those of a clip's first frame followed by grey ones."""

    boundary: float = 0.9

    pipeline = "WanImageToVideoPipeline"
    offers = Wan.offers | {"references"}
    least_references = most_references = 1

    @property
    def input_channels(self) -> int:
        return 2 * self.channels + FRAME_STRIDE  # and a mask that marks that frame

    def feature_shapes(self, data: CaptionedClips) -> dict[str, tuple[int, ...]]:
        shapes = super().feature_shapes(data)
        return shapes | {REFERENCES: (1, *shapes["latents"])}

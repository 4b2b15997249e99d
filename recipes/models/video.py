"""What Wan and the DiT have in common: both work on the latents of Wan's VAE."""

from dataclasses import dataclass
from math import gcd, prod
from typing import ClassVar

from recipes.models.denoiser import T5_XXL, Denoiser, EncoderSizes, at_size
from recipes.spec.data import Captioned, CaptionedClips
from recipes.spec.faults import Findings
from recipes.spec.fixes import one_of
from recipes.spec.plan import Plan
from recipes.spec.rules import divisors, rule_for

VIDEO_CHANNELS = 16  # of Wan's VAE
PATCH_VALUES = VIDEO_CHANNELS * 2 * 2
FRAME_STRIDE = 4  # Wan's VAE keeps the first frame, and joins the rest in fours


@dataclass(frozen=True)
class VideoTransformer(Denoiser):
    """A transformer over 2 x 2 patches of the latents of Wan's VAE, with cross-attention to UMT5's embeddings."""

    layers: int
    heads: int
    head_size: int
    text_size: int

    size_fields: ClassVar = {"num_layers": "layers"}
    frame_rate = 16
    channels: ClassVar[int] = VIDEO_CHANNELS  # of its latents
    encoders = EncoderSizes(5_681_000_000, 127_000_000, **T5_XXL)  # UMT5-XXL's encoder

    @property
    def hidden(self) -> int:
        return self.heads * self.head_size

    def grid(self, data: CaptionedClips) -> tuple[int, int, int]:
        """Patches in time, height and width."""
        return (
            (data.frames - 1) // FRAME_STRIDE + 1,
            data.height // self.pixel_multiple,
            data.width // self.pixel_multiple,
        )

    def grids(self, data: CaptionedClips) -> list[tuple[int, int, int]]:
        """The grid of each size that samples are cropped to."""
        return [self.grid(at_size(data, size)) for size in self.sizes(data)]

    def feature_shapes(self, data: CaptionedClips) -> dict[str, tuple[int, ...]]:
        frames, rows, columns = self.grid(data)
        return {
            "latents": (self.channels, frames, 2 * rows, 2 * columns),
            "prompt_embeds": (data.text_length, self.text_size),
        }

    def encoding_bytes(self, data: Captioned) -> int:
        return (10_000 + 24 * data.frame_count if data.frame_count > 1 else 4_000) * data.height * data.width

    def decoding_bytes(self, data: Captioned) -> int:
        """Wan's VAE decodes the first frame, and then four at a time."""
        return (19_470 + 12 * data.frame_count if data.frame_count > 1 else 6_920) * data.height * data.width

    def encoder_sizes(self) -> dict[tuple[str, str], int]:
        return {("vae", "z_dim"): self.channels, ("text_encoder", "d_model"): self.text_size}


ON_WAN_LATENTS = {"overlap_param_gather": True, "encoders": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "text_length": 512}


@rule_for(VideoTransformer)
def frames(plan: Plan[VideoTransformer, CaptionedClips]) -> Findings:
    """A clip has one frame more than a multiple of 4, the VAE's stride in time."""
    count = plan.data.frames
    if extra := (count - 1) % FRAME_STRIDE:
        yield (
            f"--frames {count} is not 1 more than a multiple of {FRAME_STRIDE}",
            one_of("frames", [count - extra, count - extra + FRAME_STRIDE]),
        )


@rule_for(VideoTransformer)
def patch_split(plan: Plan[VideoTransformer, CaptionedClips]) -> Findings:
    """Under CP, the patches are a multiple of 2 x CP, in every bucket."""
    grids, cp = plan.architecture.grids(plan.data), plan.parallelism.cp
    if cp > 1 and (grid := next((each for each in grids if prod(each) % (2 * cp)), None)):
        patches, shared = prod(grid), gcd(*map(prod, grids))
        yield (
            f"{' x '.join(map(str, grid))} = {patches} patches are not a multiple of 2 x {cp} (--cp) = {2 * cp}",
            one_of("cp", divisors(shared // 2) if shared % 2 == 0 else [1]),
            "cp",
            "frames",
            "height",
            "width",
        )

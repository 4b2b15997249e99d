"""The presets and factories of the SDXL UNet, Wan 2.1 for video, and NeMo's DiT."""

from math import gcd, prod
from typing import Unpack

from recipes.api.factories import finetuning, pretraining
from recipes.api.keywords import CaptionedClipsKeywords
from recipes.api.recipe import Recipe
from recipes.checks.registry import divisors, rule_for
from recipes.models.dit import Dit
from recipes.models.sdxl import CLIP_TOKENS, Sdxl
from recipes.models.video import FRAME_STRIDE, VideoTransformer
from recipes.models.wan import Wan
from recipes.spec.data import CaptionedClips
from recipes.spec.family import Family, Preset, twin_preset
from recipes.spec.faults import Findings
from recipes.spec.fixes import one_of, use
from recipes.spec.plan import Plan


@rule_for(Sdxl)
def still_images(plan: Plan[Sdxl, CaptionedClips]) -> Findings:
    """SDXL takes images, and captions no longer than CLIP's 77 positions."""
    if (count := plan.data.frames) > 1:
        yield f"--frames {count} asks for video, and {plan.model} makes images", use(frames=1)
    if (length := plan.data.text_length) > CLIP_TOKENS:
        yield f"--text-length {length} is more than CLIP's {CLIP_TOKENS} positions", use(text_length=CLIP_TOKENS)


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


SHARED = {"overlap_param_gather": True}
ON_WAN_LATENTS = SHARED | {"encoders": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "text_length": 512}
# 21 x 30 x 52 = 32,760 tokens, whose activations fit only with recompute.
WAN_CLIPS = ON_WAN_LATENTS | {"frames": 81, "height": 480, "width": 832, "recompute": "full", "global_batch_size": 8}
SMALL = {"height": 64, "width": 64, "text_length": 32}

FAMILY = Family[Sdxl | Wan | Dit, CaptionedClips](
    name="diffusion",
    summary="SDXL, Wan 2.1 and DiT image and video diffusion",
    data=CaptionedClips,
    finetune_defaults={"lr": 1e-5},
    presets=(
        Preset(
            "sdxl",
            "the SDXL base UNet",
            Sdxl(),
            SHARED
            | {"encoders": "stabilityai/stable-diffusion-xl-base-1.0", "text_length": 77, "global_batch_size": 64},
            twin="tiny",
            published="stabilityai/stable-diffusion-xl-base-1.0",
            scheduler={"prediction_type": "epsilon"},
        ),
        Preset(
            "wan-1.3b",
            "Wan 2.1 text-to-video 1.3B",
            Wan(30, 12, 128, 4096, 8960),
            WAN_CLIPS,
            twin="tiny-wan",
            published="Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
            scheduler={"flow_shift": 3.0},
        ),
        Preset(
            "wan-14b",
            "Wan 2.1 text-to-video 14B",
            Wan(40, 40, 128, 4096, 13824),
            WAN_CLIPS,
            twin="tiny-wan",
            published="Wan-AI/Wan2.1-T2V-14B-Diffusers",
            scheduler={"flow_shift": 3.0},
        ),
        Preset(
            "dit-xl",
            "NeMo's DiT-XL with cross-attention, for images or clips",
            Dit(28, 16, 72, 4096),
            ON_WAN_LATENTS | {"height": 256, "width": 256, "micro_batch_size": 8, "global_batch_size": 256},
            twin="tiny-dit",
        ),
        twin_preset("tiny", "SDXL's three levels, narrow", Sdxl((32, 64, 96), (0, 1, 2), 16, (16, 32), 8), **SMALL),
        twin_preset("tiny-wan", "three Wan blocks, on clips of five frames", Wan(3, 4, 24, 32, 192), frames=5, **SMALL),
        twin_preset("tiny-dit", "three DiT blocks", Dit(3, 4, 72, 32), **SMALL),
    ),
)


def pretrain_recipe(
    model: str | None = None, **options: Unpack[CaptionedClipsKeywords]
) -> Recipe[Sdxl | Wan | Dit, CaptionedClips]:
    """A recipe for a preset. The keywords are the command line's flags, with underscores."""
    return pretraining(FAMILY, model, options)


def finetune_recipe(
    model: str | None = None, **options: Unpack[CaptionedClipsKeywords]
) -> Recipe[Sdxl | Wan | Dit, CaptionedClips]:
    """As `pretrain_recipe`, for full fine-tuning or, with `finetune="lora"`, for LoRA."""
    return finetuning(FAMILY, model, options)

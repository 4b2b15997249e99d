"""SDXL's presets, and its own rule."""

from recipes.models.denoiser import TINY_SIZES
from recipes.models.sdxl import CLIP_TOKENS, Sdxl
from recipes.spec.data import CaptionedClips
from recipes.spec.family import Preset, twin_preset
from recipes.spec.faults import Findings
from recipes.spec.fixes import use
from recipes.spec.plan import Plan
from recipes.spec.rules import rule_for


@rule_for(Sdxl)
def still_images(plan: Plan[Sdxl, CaptionedClips]) -> Findings:
    """SDXL takes images, and captions no longer than CLIP's 77 positions."""
    if (count := plan.data.frames) > 1:
        yield f"--frames {count} asks for video, and {plan.model} makes images", use(frames=1)
    if (length := plan.data.text_length) > CLIP_TOKENS:
        yield f"--text-length {length} is more than CLIP's {CLIP_TOKENS} positions", use(text_length=CLIP_TOKENS)


PRESETS = (
    Preset(
        "sdxl",
        "the SDXL base UNet",
        Sdxl(),
        {
            "overlap_param_gather": True,
            "encoders": "stabilityai/stable-diffusion-xl-base-1.0",
            "text_length": 77,
            "global_batch_size": 64,
        },
        twin="tiny",
        published="stabilityai/stable-diffusion-xl-base-1.0",
        scheduler={"prediction_type": "epsilon"},
    ),
    twin_preset("tiny", "SDXL's three levels, narrow", Sdxl((32, 64, 96), (0, 1, 2), 16, (16, 32), 8), **TINY_SIZES),
)

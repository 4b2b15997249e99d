"""SDXL's presets, and its own rule."""

from recipes.models.denoiser import TINY_SIZES, Denoiser
from recipes.models.sdxl import CLIP_TOKENS, Sdxl
from recipes.spec.data import Captioned
from recipes.spec.family import Preset, twin_preset
from recipes.spec.faults import Findings
from recipes.spec.fixes import drop, use
from recipes.spec.plan import Plan
from recipes.spec.rules import rule_for


@rule_for(Denoiser)
def still_images(plan: Plan[Denoiser, Captioned]) -> Findings:
    """A model of images takes one frame. SDXL takes captions no longer than CLIP's 77 positions."""
    if (count := plan.data.frame_count) > 1 and not plan.architecture.frame_rate:
        yield f"--frames {count} asks for video, and {plan.model} makes images", use(frames=1)
    if (length := plan.data.text_length) > CLIP_TOKENS and isinstance(plan.architecture, Sdxl):
        yield f"--text-length {length} is more than CLIP's {CLIP_TOKENS} positions", use(text_length=CLIP_TOKENS)


@rule_for(Sdxl)
def train_text_encoder(plan: Plan[Sdxl, Captioned]) -> Findings:
    """The text encoders are trained under LoRA alone, and on captions that are not encoded yet."""
    if not plan.data.train_text_encoder:
        return
    if plan.tuning.finetune != "lora":
        yield "--train-text-encoder needs LoRA", use(finetune="lora") | drop("train_text_encoder"), "finetune"
    if not plan.data.path or plan.data.encoded:
        yield "--train-text-encoder needs images with their captions in --data", drop("train_text_encoder"), "data"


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

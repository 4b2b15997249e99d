"""FLUX.1's presets, and its own rule."""

from typing import Any

from recipes.models.denoiser import TINY_SIZES, Denoiser
from recipes.models.flux import Flux, FluxKontext
from recipes.spec.data import Captioned
from recipes.spec.family import Preset, twin_preset
from recipes.spec.faults import Findings
from recipes.spec.fixes import drop
from recipes.spec.plan import Plan
from recipes.spec.rules import rule_for


@rule_for(Denoiser)
def guidance(plan: Plan[Any, Captioned]) -> Findings:
    """Only a FLUX with a guidance embedding is told a guidance."""
    if plan.was_given("guidance") and "guidance" in plan.architecture.offers and not plan.architecture.guidance:
        yield f"--guidance has no effect on {plan.model}, which has no guidance embedding", drop("guidance")


KONTEXT = "black-forest-labs/FLUX.1-Kontext-dev"

PRESETS = (
    Preset(
        "flux-dev",
        "FLUX.1 dev, with its guidance embedding",
        Flux(),
        {"global_batch_size": 64, "text_length": 512, "encoders": "black-forest-labs/FLUX.1-dev"},
        twin="tiny",
        published="black-forest-labs/FLUX.1-dev",
        scheduler={"use_dynamic_shifting": True},
    ),
    Preset(
        "flux-schnell",
        "FLUX.1 schnell",
        Flux(guidance=False),
        {"global_batch_size": 64, "text_length": 256, "encoders": "black-forest-labs/FLUX.1-schnell"},
        twin="tiny",
        published="black-forest-labs/FLUX.1-schnell",
        scheduler={"shift": 1.0},
    ),
    Preset(
        "flux-kontext",
        "FLUX.1 Kontext dev, which edits an image",
        FluxKontext(),
        {"global_batch_size": 64, "text_length": 512, "encoders": KONTEXT, "references": 1},
        twin="tiny-flux-kontext",
        published=KONTEXT,
        scheduler={"use_dynamic_shifting": True},
        by_name_only=True,
    ),
    twin_preset(
        "tiny",
        "two joint and four single blocks",
        Flux(joint_blocks=2, single_blocks=4, heads=2, t5_size=64, clip_size=32),
        height=64,
        width=64,
        text_length=32,
    ),
    twin_preset("tiny-flux-kontext", "the same, for editing", FluxKontext(2, 4, 2, 64, 32), references=1, **TINY_SIZES),
)

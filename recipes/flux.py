"""The presets and factories of FLUX.1 and FLUX.2, which make and edit images."""

from typing import Any, Unpack

from recipes.api.factories import finetuning, pretraining
from recipes.api.keywords import CaptionedKeywords
from recipes.api.recipe import Recipe
from recipes.models.flux import Flux
from recipes.models.flux import presets as flux
from recipes.models.flux2 import presets as flux2
from recipes.spec.data import Captioned
from recipes.spec.family import Family

FAMILY = Family[Any, Captioned](
    name="flux",
    summary="FLUX.1 and FLUX.2, which make and edit images",
    data=Captioned,
    finetune_defaults={"lr": 1e-5},
    presets=(*flux.PRESETS, *flux2.PRESETS),
)


def pretrain_recipe(model: str | None = None, **options: Unpack[CaptionedKeywords]) -> Recipe[Flux, Captioned]:
    """A recipe for a preset. The keywords are the command line's flags, with underscores."""
    return pretraining(FAMILY, model, options)


def finetune_recipe(model: str | None = None, **options: Unpack[CaptionedKeywords]) -> Recipe[Flux, Captioned]:
    """As `pretrain_recipe`, for full fine-tuning or, with `finetune="lora"`, for LoRA."""
    return finetuning(FAMILY, model, options)

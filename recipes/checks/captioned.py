"""Rules for the data of diffusion models. The readers are imported only when there is data."""

import json
import os
from pathlib import Path

from recipes.checks.registry import findings_of, nearest_multiples, rule_for
from recipes.files.paths import is_hub_id
from recipes.models.denoiser import DenoiserPlan
from recipes.spec.data import Captioned
from recipes.spec.faults import Findings
from recipes.spec.options import flag


@rule_for(Captioned)
def image_size(plan: DenoiserPlan) -> Findings:
    """Height and width are whole numbers of patches."""
    multiple = plan.architecture.pixel_multiple
    for name in ("height", "width"):
        if (pixels := getattr(plan.data, name)) % multiple:
            yield (
                f"{flag(name)} {pixels} is not a multiple of {multiple}, the pixels that one patch covers",
                f"{flag(name)} {nearest_multiples(pixels, multiple)}",
            )


@rule_for(Captioned, reads_files=True)
def encoders(plan: DenoiserPlan) -> Findings:
    """The encoders have data to encode. Those in a local folder have the sizes that the model takes."""
    source, fix = plan.data.encoders, "name a diffusers pipeline of this model: its folder, or its Hugging Face id"
    if not plan.data.path:
        if plan.was_given("encoders"):
            yield "--encoders has no effect on synthetic batches", "drop --encoders", "data"
        if plan.data.encoded:
            yield "--encoded has no effect on synthetic batches", "drop --encoded", "data"
    elif plan.data.encoded and not os.path.exists(source or ""):
        return  # they only name what made the features, perhaps on another machine
    elif source and os.path.isdir(source):
        for (part, key), wanted in plan.architecture.encoder_sizes().items():
            config = Path(source, part, "config.json")
            try:
                if (found := json.loads(config.read_bytes()).get(key)) != wanted:
                    yield f"{config} has {key} {found}, and this model takes {wanted}", fix
            except (OSError, ValueError, AttributeError):
                yield f"--encoders has no readable {config}", fix
    elif source and not is_hub_id(source):
        yield f"--encoders {source} is neither a folder nor a Hugging Face id", fix


@rule_for(Captioned, reads_files=True)
def captioned_files(plan: DenoiserPlan) -> Findings:
    """Every sample decodes and has a caption, or has features of the model's shapes. A cache matches the recipe."""
    if plan.data.path:
        from recipes.checks.reading.captioned import examine

        yield from findings_of(lambda: examine(plan))

"""Rules for sampling during training."""

import os
from pathlib import Path

from recipes.checks.registry import rule, rule_for
from recipes.files.paths import is_hub_id
from recipes.spec.data import Captioned
from recipes.spec.faults import Findings
from recipes.spec.options import flag
from recipes.spec.plan import Plan
from recipes.spec.recording import SAMPLE_OPTIONS


@rule
def sampling(plan: Plan) -> Findings:
    """Sampling has prompts, comes within a run on real data, and has a model that can take them."""
    records, steps = plan.records, plan.training.max_steps
    if not records.sample_prompt:
        for name in filter(plan.settings.get, SAMPLE_OPTIONS):
            yield f"{flag(name)} has no effect without --sample-prompt", f"drop {flag(name)}", "sample_prompt"
        return
    if not plan.data.path:
        yield "--sample-prompt has no meaning for a run on synthetic batches", "drop --sample-prompt", "data"
    if isinstance(plan.data, Captioned) and not plan.architecture.published():
        yield f"diffusers has no pipeline that samples {plan.model}", "drop --sample-prompt"
    if records.sample_image and "vision" not in plan.architecture.towers:
        yield f"{plan.model} has no vision tower to look at --sample-image", "drop --sample-image"
    if records.sample_every and records.sample_every > steps:
        message = f"--sample-every {records.sample_every} comes after --max-steps {steps}"
        yield message, f"--sample-every {steps}", "max_steps"


@rule_for(object, reads_files=True)
def sampling_files(plan: Plan) -> Findings:
    """The image of the prompts can be read. A run on stored features has encoders for its prompts."""
    data, image = plan.data, plan.records.sample_image
    if image:
        from recipes.datasets.images import is_readable

        if not is_readable(Path(image)):
            yield f"--sample-image {image} cannot be read as an image", "name a PNG or a JPEG"
    source = data.encoders if plan.records.sample_prompt and isinstance(data, Captioned) and data.encoded else None
    if source and not (os.path.isdir(source) or is_hub_id(source)):
        yield f"--sample-prompt needs the encoders in {source}, which is no folder here", "drop --sample-prompt"

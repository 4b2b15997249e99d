"""The rule for the files that sampling during training needs."""

import os
from pathlib import Path

from recipes.files.paths import is_hub_id
from recipes.spec.data import Captioned
from recipes.spec.faults import Findings
from recipes.spec.fixes import drop
from recipes.spec.plan import Plan
from recipes.spec.rules import rule_for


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
        yield f"--sample-prompt needs the encoders in {source}, which is no folder here", drop("sample_prompt")

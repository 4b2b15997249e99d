"""Rules for the data of diffusion models. The readers are imported only when there is data."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

from recipes.checks.samples import findings_in_data
from recipes.files.paths import is_hub_id
from recipes.models.denoiser import DenoiserPlan
from recipes.resolving.scheduler import scheduler_of
from recipes.spec.data import Captioned
from recipes.spec.faults import Findings, either, shown
from recipes.spec.fixes import drop, one_of
from recipes.spec.options import flag
from recipes.spec.rules import multiples_beside, rule_for
from recipes.stored.hub import Repository, json_object
from recipes.stored.weights import WeightsError


@rule_for(Captioned)
def image_size(plan: DenoiserPlan) -> Findings:
    """Height and width are whole numbers of patches."""
    multiple = plan.architecture.pixel_multiple
    for name in ("height", "width"):
        if (pixels := getattr(plan.data, name)) % multiple:
            yield (
                f"{flag(name)} {pixels} is not a multiple of {multiple}, the pixels that one patch covers",
                one_of(name, multiples_beside(pixels, multiple)),
            )


@rule_for(Captioned)
def encode_once(plan: DenoiserPlan) -> Findings:
    """Encoding once needs images or clips to encode."""
    if plan.data.encode_once and (plan.data.encoded or not plan.data.path):
        yield "--encode-once has no effect without images or clips in --data", drop("encode_once"), "data"


@rule_for(Captioned, reads_files=True)
def other_model(plan: DenoiserPlan) -> Findings:
    """--init-from is not a model that has the preset's shapes and is trained in another way."""
    if not (name := plan.saving.init_from) or plan.saving.resume:
        return
    path, model, index = Path(name), plan.architecture, dict[str, Any]()
    is_part = re.fullmatch(r"transformer(_\d)?|unet", path.name) is not None  # of a pipeline
    with contextlib.suppress(WeightsError):  # the rule of --init-from says so
        file = Repository(str(path.parent) if is_part else name, fetches=False).file("", "model_index.json")
        index = json_object(file) if file else {}
    kind, parts = (
        str(index.get("_class_name", "")),
        [key for key, value in index.items() if value and value != [None] * 2],
    )
    clues = " ".join([*path.parts[-1 - is_part :], kind, *parts])
    known = [what for pattern, what in model.relatives.items() if re.search(pattern, clues, re.IGNORECASE)]
    if known or (kind and model.pipeline and not re.fullmatch(model.pipeline, kind)):
        yield (
            f"--init-from {name} is {[*known, f'a {kind}'][0]}, and it would be trained as {plan.model} is",
            "name another model, since this one cannot be trained yet" + ("" if index else "; or correct its name"),
        )


@rule_for(Captioned, reads_files=True)
def encoders(plan: DenoiserPlan) -> Findings:
    """The encoders have data to encode. Those in a local folder have the sizes that the model takes."""
    source, fix = plan.data.encoders, "name a diffusers pipeline of this model: its folder, or its Hugging Face id"
    if not plan.data.path:
        if plan.was_given("encoders"):
            yield "--encoders has no effect on synthetic batches", drop("encoders"), "data"
        if plan.data.encoded:
            yield "--encoded has no effect on synthetic batches", drop("encoded"), "data"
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


@rule_for(Captioned, reads_samples=True)
def captioned_files(plan: DenoiserPlan) -> Findings:
    """Every sample decodes and has a caption, or has features of the model's shapes. A cache matches the recipe."""
    if plan.data.path:
        yield from findings_in_data(plan)


@rule_for(Captioned, reads_files=True)
def scheduler(plan: DenoiserPlan) -> Findings:
    """The scheduler of --init-from has an objective and a schedule of noise that this model trains on."""
    try:
        config = {} if plan.saving.resume else scheduler_of(plan)
    except WeightsError as error:
        if os.path.isdir(str(plan.saving.init_from)):  # or else the rule of --init-from says so
            yield str(error), "correct it, or name the folder of the model alone"
        return
    for key, usual in plan.architecture.scheduler.items():
        if config.get(key) not in (None, *usual):
            found = f"the scheduler of --init-from has {key} {shown(config[key])}"
            message = f"{found}, and {plan.model} trains with {either(usual)}"
            yield message, "name the folder of the model alone, to train with that all the same"

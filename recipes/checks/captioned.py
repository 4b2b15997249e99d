"""Rules for the data of diffusion models. The readers are imported only when there is data."""

import json
import os
from math import gcd
from pathlib import Path

from recipes.checks.samples import findings_in_data
from recipes.files.paths import is_hub_id
from recipes.models.denoiser import Denoiser, DenoiserPlan
from recipes.resolving.scheduler import scheduler_of
from recipes.spec.data import Captioned
from recipes.spec.family import find_family
from recipes.spec.faults import Findings, either, shown
from recipes.spec.fixes import drop, one_of, use
from recipes.spec.options import flag
from recipes.spec.rules import divisors, multiples_beside, rule_for
from recipes.stored.pipelines import other_pipeline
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
    if other := other_pipeline(plan.architecture, name):
        presets = [each for family in ("flux", "diffusion") for each in find_family(family).presets if each.published]
        yield (
            f"--init-from {name} is {other}, and it would be trained as {plan.model} is",
            f"drop --model, or correct a file's name; these can be trained: {', '.join(each.name for each in presets)}",
        )


@rule_for(Captioned, reads_files=True)
def references(plan: DenoiserPlan) -> Findings:
    """Folders of reference images exist apart from --data. An editing model gets as many images as it takes."""
    data, model = plan.data, plan.architecture
    if "references" not in model.offers:
        return
    for folder in data.control_data:
        if not data.path or not os.path.isdir(folder):
            yield (
                f"--control-data {folder} is no folder, or there is no --data",
                "name the images to edit, and their results",
                "data",
            )
        elif any(Path(folder).is_relative_to(source.path) for source in data.sources):
            yield (
                f"--control-data {folder} is within --data, where it would be trained on",
                "move it beside that folder",
            )
    if data.control_data and data.references != len(data.control_data):
        yield f"--references {data.references} is not the number of --control-data folders", drop("references")
    elif data.references < model.least_references:
        fix = drop("references") if plan.was_given("references") else "give --control-data, or a column called control"
        yield f"{plan.model} starts from an image, and has none", fix, "data"
    elif data.references > model.most_references:
        yield (
            f"{plan.model} takes {model.most_references} reference image, not {data.references}",
            use(references=1) if model.frame_rate else "--model flux2-klein, which takes more",
        )
    if model.frame_rate and data.references and data.frame_count == 1:
        yield "a clip of one frame has nothing to follow its first", use(frames=5), "frames"
    if "processor" in model.processors and data.caption_dropout:
        yield f"{plan.model} encodes a caption together with its images, and cannot drop it", drop("caption_dropout")
    if data.text_length <= (markup := model.markup_tokens(data)):
        yield (
            f"--text-length {data.text_length} leaves no room beside {markup} tokens of markup and images",
            use(text_length=markup + 256),
        )


@rule_for(Denoiser)
def token_split(plan: DenoiserPlan) -> Findings:
    """Under CP, the tokens of an image and those of its caption each split evenly, in every bucket."""
    counts, cp = plan.architecture.split_tokens(plan.data), plan.parallelism.cp
    if uneven := [count for count in counts if count % cp]:
        yield (
            f"--cp {cp} does not divide {uneven[0]} tokens",
            one_of("cp", divisors(gcd(*counts))),
            "cp",
            "height",
            "width",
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

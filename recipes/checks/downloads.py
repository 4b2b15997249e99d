"""What a plan's workers read from the Hugging Face Hub. Nodes may have no network, so it is fetched before launch."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from recipes.datasets.indexed import has_samples
from recipes.datasets.summary import summary_of
from recipes.files.paths import is_hub_id
from recipes.models.denoiser import DenoiserPlan, encoder_stem
from recipes.spec.architecture import Published
from recipes.spec.data import Captioned, Text
from recipes.spec.faults import Fault
from recipes.spec.options import as_typed
from recipes.spec.plan import Plan
from recipes.stored.hub import COMPANIONS, PROCESSORS, NotCachedError, Repository
from recipes.stored.published import Source
from recipes.stored.weights import WeightsError


@dataclass(frozen=True)
class Download:
    option: str
    name: str  # its id
    find: Callable[[Repository], object]  # asks for each file that the workers will


def downloads(plan: Plan) -> list[Download]:
    return [each for each in _sources(plan) if is_hub_id(each.name) and not os.path.isdir(each.name)]


def uncached(plan: Plan) -> Iterator[Download]:
    for each in downloads(plan):
        try:
            each.find(Repository(each.name, fetches=False))
        except WeightsError:
            yield each


def download_faults(plan: Plan, fetch: bool) -> list[Fault]:
    """A fault for each model that is not whole in the cache, after trying to `fetch` it."""
    faults = []
    for each in downloads(plan):
        try:
            each.find(Repository(each.name, fetches=fetch))
        except WeightsError as error:
            fix = f"give {as_typed(each.option, 'FOLDER')}, or another id"
            if isinstance(error, NotCachedError):
                fix = f"run `hf download {each.name}` into that cache where there is a network; or {fix}"
            faults.append(Fault("download", str(error), fix))
    return faults


def _sources(plan: Plan[Any, Any]) -> Iterator[Download]:
    data, saving, published = plan.data, plan.saving, plan.architecture.published()
    if saving.init_from and published and (not saving.resume or plan.tuning.finetune == "lora"):
        yield Download("init_from", saving.init_from, partial(_weights, published))
        if saving.init_vision:
            yield Download("init_vision", saving.init_vision, partial(_weights, published))
    if isinstance(data, Text) and data.tokenizer:
        marks_images = saving.init_from and plan.architecture.vision  # with the tokenizer's special tokens
        if has_samples(data) or data.hf_tokenizer or marks_images or plan.records.sample_prompt:
            yield Download("tokenizer", data.tokenizer, Repository.tokenizer)
    if isinstance(data, Captioned) and data.path and data.encoders:
        lacks_features = any("encoded" in finding[2:] for finding in summary_of(data).notes)
        if not data.encoded or lacks_features or plan.records.sample_prompt:
            yield Download("encoders", data.encoders, partial(_encoders, plan))


def _weights(published: Published, repository: Repository) -> None:
    Source(repository, published).files()
    beside = (*COMPANIONS, *PROCESSORS) if published.is_own_class else COMPANIONS
    for name in ["model_index.json"] if published.subfolder else beside:  # so that an export needs no network
        repository.file("", name)


def _encoders(plan: DenoiserPlan, repository: Repository) -> None:
    if plan.records.sample_prompt:
        repository.file("scheduler", "scheduler_config.json")
    for part, _ in plan.architecture.encoder_sizes():
        repository.model(part, encoder_stem(part))
        if part.startswith("text_encoder"):
            repository.tokenizer(part.replace("text_encoder", "tokenizer"))
    for part in plan.architecture.processors:
        repository.processor(part)

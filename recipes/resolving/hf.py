"""The architecture of an open preset, which is that of the model in --init-from."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from recipes.files.memo import remembered
from recipes.models.hf_text import HuggingFace
from recipes.spec.family import Preset
from recipes.spec.faults import refusal
from recipes.spec.fixes import drop
from recipes.stored.checkpoints import last_checkpoint
from recipes.stored.facts import facts_of
from recipes.stored.hub import Repository
from recipes.stored.plans import architecture_from, plan_as_json
from recipes.stored.published import Source
from recipes.stored.weights import WeightsError


def with_its_model(preset: Preset[Any], given: Mapping[str, Any]) -> Preset[Any]:
    """A resumed run keeps the architecture that it had."""
    if preset.architecture.config:
        return preset
    run, name = given.get("resume"), given.get("init_from")

    def read() -> dict[str, Any]:
        if run and (checkpoint := last_checkpoint(run)) and checkpoint.plan.model == preset.name:
            return plan_as_json(checkpoint.plan)["architecture"]
        if preset.is_twin:
            raise refusal("model", f"{preset.name} is made from another model, by --rehearse", drop("model"))
        if not name:
            raise refusal("init-from", f"--model {preset.name} stands for a published model", "give --init-from")
        try:
            source = Source(Repository(name), preset.architecture.published())
            if source.config.get("quantization_config"):
                raise refusal("init-from", f"{name} is quantized", "name the model in bf16, fp16 or fp32")
            if source.is_local:
                source.tensors()  # their faults are found sooner than its facts
            processor = Repository(name).processor() if preset.architecture.vision else None
        except WeightsError as error:
            raise refusal(
                "init-from", str(error), "name a folder that save_pretrained wrote, or a Hugging Face id"
            ) from None
        return _facts(name, json.dumps(source.config), processor)["model"]

    found = remembered(("architecture", preset.architecture.backend, run, name), read)
    return replace(preset, architecture=architecture_from(type(preset.architecture), found))


def twin_of(model: HuggingFace) -> HuggingFace:
    facts = not model.vision and remembered(
        ("twin", model.config), lambda: _facts(model.model_type, model.config)["twin"]
    )
    if not facts:
        raise refusal("rehearse", f"no tiny {model.model_type} can be made from its config", "use --trace in its place")
    return architecture_from(HuggingFace, facts)


def _facts(name: str, config: str, processor: Path | None = None) -> dict[str, Any]:
    try:
        return facts_of(config, processor)
    except WeightsError as error:
        raise refusal("init-from", f"{name} cannot be trained: {error}", "name another model in --init-from") from None

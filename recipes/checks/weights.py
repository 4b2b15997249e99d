"""Rules for published weights."""

import contextlib
from dataclasses import replace
from math import prod
from typing import Any

from recipes.spec.family import find_family
from recipes.spec.faults import Findings, some
from recipes.spec.fixes import drop
from recipes.spec.plan import DETECTED, Plan
from recipes.spec.rules import rule_for, warning
from recipes.stored.configs import differences, own_config, unknown_keys
from recipes.stored.hub import NotCachedError, json_object
from recipes.stored.published import MARKS, SingleFile, Source, source_of
from recipes.stored.weights import FLOATS, WeightsError


@rule_for(object, reads_files=True)
def init_from(plan: Plan) -> Findings:
    """Published weights have the preset's config. Those in a folder are whole safetensors, with its parameters."""
    name = plan.saving.init_from
    if not name or plan.saving.resume:
        return
    preset = find_family(plan.family).preset(plan.model)
    is_usual = name == preset.published and plan.architecture == preset.architecture.for_data(plan.data)
    if not (source := source_of(plan, fetches=not is_usual)):
        yield (
            f"neither transformers nor diffusers has {plan.model}" + (" with this --arch" if plan.custom.arch else ""),
            drop("init_from"),
        )
        return
    try:
        if found := differences(source.published, source.config):
            yield f"--init-from {name} is not {plan.model}: {some(found)}", _remedy(plan)
        elif source.is_local:
            yield from _tensor_faults(plan, source)
    except NotCachedError as error:
        if not is_usual:  # whose config is known to be the preset's; the launch fetches it
            yield str(error), f"run `hf download {name}` where there is a network, into that cache; or name a folder"
    except WeightsError as error:
        other = "give the --model that it is, or " if source.is_single_file and source.published.subfolder else ""
        yield str(error), f"{other}name a folder that save_pretrained wrote, or a Hugging Face id"


def _tensor_faults(plan: Plan, source: Source) -> Findings:
    name, tensors = plan.saving.init_from, {key: each.entry for key, each in source.tensors().items()}
    is_own = source.published.is_own_class  # whose files may hold tables of integers, and tensors that it passes over
    if quantized := [key for key, entry in tensors.items() if entry.dtype not in FLOATS and not is_own]:
        yield f"--init-from {name} has quantized {some(quantized, most=3)}", "name the model in bf16, fp16 or fp32"
    seeded = [group for group in plan.architecture.groups if group.tower == "projector" and plan.saving.init_vision]
    model: Any = plan.architecture
    model = replace(model, vocabulary=model.vocabulary - source.added_tokens) if source.added_tokens else model
    wanted = model.parameters + source.published.spare - sum(group.parameters for group in seeded)
    count = sum(prod(entry.shape) for entry in tensors.values())
    if count < wanted or (
        count > wanted and not is_own and own_config(source.published, source.config) is source.config
    ):
        problem = "lacks tensors" if count < wanted else "has unexpected tensors"
        message = f"--init-from {name} {problem}: it has {count:,} parameters, and {plan.model} {wanted:,}"
        yield message, "save the whole model again, with any adapters merged"


def _remedy(plan: Plan) -> str:
    if plan.origin("arch") == DETECTED:
        return "choose a model without those settings"
    return "drop --model and --arch, so that the model follows its config"


@warning
def config_keys(plan: Plan) -> Findings:
    """A published config has only keys that its library knows. Any other is passed over, there and here."""
    if not plan.saving.resume and (source := source_of(plan, fetches=False)):
        with contextlib.suppress(WeightsError):  # the rule has said so
            if keys := unknown_keys(source.published, source.config):
                message = f"the config of {plan.saving.init_from} has keys that are not used: {some(keys)}"
                yield message, "none, unless they matter"


@warning
def unused_parts(plan: Plan) -> Findings:
    """A pipeline or a single file holds only parts that the run uses. Any other is named."""
    if plan.saving.resume or not (source := source_of(plan, fetches=False)) or not source.published.subfolder:
        return
    with contextlib.suppress(WeightsError):  # the rule has said so
        if isinstance(source, SingleFile):
            parts = [each for each in source.others() if each not in MARKS]
            fix = "none, unless they differ from those of --encoders"
        else:
            parts, fix = _unused_in_pipeline(plan, source), "none, unless the model was trained with them"
        if parts:
            yield f"--init-from {plan.saving.init_from} has parts that are not used: {some(parts)}", fix


def _unused_in_pipeline(plan: Plan[Any, Any], source: Source) -> list[str]:
    index = source.repository.file("", "model_index.json")
    used = {
        source.published.subfolder,
        *source.published.parts,
        *plan.architecture.processors,
        *plan.architecture.pipeline_settings(),
        "is_distilled",
        "expand_timesteps",
        "scheduler",
        *(part for part, _ in plan.architecture.encoder_sizes()),
    }
    if not plan.data.caption_dropout:  # a dropped caption is encoded as an empty one
        used.add("force_zeros_for_empty_prompt")
    parts = (name for name, value in (json_object(index) if index else {}).items() if value and value != [None, None])
    return [name for name in parts if name not in used and not name.startswith(("_", "tokenizer"))]

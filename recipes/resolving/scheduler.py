"""The options that follow from the scheduler of the pipeline that a run starts from."""

from math import exp
from typing import Any

from recipes.files.memo import remembered
from recipes.models.denoiser import Denoiser
from recipes.spec.family import find_family
from recipes.spec.plan import Plan
from recipes.spec.settings import Implied
from recipes.stored.hub import Repository, json_object
from recipes.stored.published import MARKS, SingleFile, source_of
from recipes.stored.weights import WeightsError

# diffusers' defaults for a shift that grows with the image's patches.
DYNAMIC = {"base_image_seq_len": 256, "max_image_seq_len": 4096, "base_shift": 0.5, "max_shift": 1.15}
OBJECTIVES = {"epsilon": "noise", "v_prediction": "v"}
NUMBERS = ("shift", "flow_shift", *DYNAMIC)
FOLLOWED = (*NUMBERS, "prediction_type", "rescale_betas_zero_snr", "use_dynamic_shifting")


def scheduler_of(plan: Plan) -> dict[str, Any]:
    """Its config, or the preset's for weights that come without one. Raises WeightsError."""
    if not (plan.saving.init_from and isinstance(plan.architecture, Denoiser)):
        return {}
    if plan.saving.init_from == (preset := find_family(plan.family).preset(plan.model)).published:
        return dict(preset.scheduler)  # which needs no network
    if isinstance(source := source_of(plan), SingleFile):
        marked = {key: value for mark in source.others() for key, value in MARKS.get(mark, {}).items()}
        return {**preset.scheduler, **marked}
    file = Repository(plan.saving.init_from).file("scheduler", "scheduler_config.json")
    config = json_object(file) if file else dict(preset.scheduler)
    if odd := [
        name
        for name in NUMBERS
        if name in config and not (type(config[name]) in (int, float) and 0 < config[name] < 1e6)
    ]:
        raise WeightsError(f"{file} has no usable number for {odd[0]}")
    return config


def implied_by_scheduler(plan: Plan[Any, Any]) -> Implied:
    def read() -> dict[str, Any]:
        try:
            return {name: value for name, value in scheduler_of(plan).items() if name in FOLLOWED}
        except WeightsError:
            return {}  # a rule says so

    if not (config := remembered(("scheduler", plan.saving.init_from, plan.model), read)):
        return {}
    found = {
        "objective": OBJECTIVES.get(str(config.get("prediction_type")), "noise"),
        "zero_snr": bool(config.get("rescale_betas_zero_snr")),
        "flow_shift": float(config.get("flow_shift", config.get("shift", 1))),
    }
    if config.get("use_dynamic_shifting"):
        low, high, least, most = (config.get(name, value) for name, value in DYNAMIC.items())
        patches = plan.data.height * plan.data.width / 16**2
        found["flow_shift"] = round(exp(min(least + (most - least) * (patches - low) / ((high - low) or 1), 4.6)), 2)
    return {
        name: (value, "the scheduler of --init-from")
        for name, value in found.items()
        if name in plan.architecture.offers
    }

"""From the keywords of a Python call to a plan."""

from collections.abc import Mapping
from typing import Any

from recipes.checks import faults_of
from recipes.checks.fitting import fitted
from recipes.estimate.sizer import sized
from recipes.files.memo import memory
from recipes.resolving.defaults import resolve
from recipes.resolving.presets import preset_for
from recipes.spec.family import Family, find_family
from recipes.spec.faults import RecipeError
from recipes.spec.features.batch import AUTO
from recipes.spec.options import accept
from recipes.spec.plan import DETECTED, A, D, P, Plan


def plan_for(family: Family[A, D], model: str | None, options: Mapping[str, Any]) -> Plan[A, D]:
    """Resolve a preset with these options. Without a name, it is that of the published weights, or else the first.

    Raises RecipeError for unknown names and impossible values. Faults between values are left to the rules.
    """
    given, faults = accept(family.options, options, family.name)
    try:
        usual = family.presets[0] if model is None else family.preset(model)
    except RecipeError as error:
        faults[:0] = error.faults
    if faults:
        raise RecipeError(faults)
    published = preset_for(family, given) if model is None else None
    preset, dimensions = published or (usual, {})
    plan: Plan[Any, D] = fitted(resolve(family, preset, given, dimensions))
    return sized(plan) if given.get("micro_batch_size") == AUTO else plan


def replanned(plan: P, changes: Mapping[str, Any]) -> P:
    """Resolve again from what was given, with these changes. `model` is one of them, and None unsets an option."""
    kept = {name: value for name, value in plan.settings.items() if plan.was_given(name)}
    if "gpu" not in changes:  # a plan from the command line keeps the machine that it found
        found = ("gpu", "gpu_memory_gb", "num_gpus", *(() if "num_gpus" in changes else ("gpus_per_node",)))
        kept |= {name: plan.settings[name] for name in found if plan.origin(name) == DETECTED}
    options = {"model": None if plan.origin("arch") == DETECTED else plan.model} | kept | dict(changes)
    return plan.like(plan_for(find_family(plan.family), options.pop("model"), options))


def what_files_say(family: str, model: str | None, options: Mapping[str, Any]) -> tuple[object, list[tuple[str, ...]]]:
    """For a launch from another machine: all that resolving these options reads here, and the faults of those files."""
    plan = plan_for(find_family(family), model, options)
    paths = (name for name in options if find_family(family).options[name].path)
    read = memory() | {("path", options[name]): plan.settings[name] for name in paths}
    anywhere = faults_of(plan, read_files=False)
    here = (each for each in faults_of(plan, read_samples=False) if each not in anywhere)
    return read, [(each.rule, each.message, str(each.fix)) for each in here]

"""Imports all that a recipe's training needs, for a process that exists to train it."""

import gc
from importlib import import_module

from recipes.backend import stack
from recipes.resolving.defaults import resolve
from recipes.spec.family import built_in_names, find_family
from recipes.spec.features.hardware import CPU
from recipes.spec.plan import Plan


def import_families() -> None:
    """Import all that CPU ranks of any family would, to learn whether this Python can."""
    for family in map(find_family, built_in_names()):
        for twin in (preset for preset in family.presets if preset.is_twin):
            import_training(resolve(family, twin, {"gpu": CPU}))


def import_training(plan: Plan) -> None:
    """Import the stack and the plan's model, with the garbage collector off.

    Collecting would take a fifth of the time.
    """
    gc.disable()
    try:
        if plan.kernels.library == "torch":
            stack.hide_transformer_engine()  # its import takes seconds, and fails where it does not match torch
        stack.load(cpu=plan.hardware.is_cpu)
        stack.choose_layers(plan.kernels.library)
        import_module("recipes.backend.train")
        import_module(plan.architecture.backend.partition(":")[0])
    finally:
        gc.freeze()  # so that later collections do not walk the modules
        gc.enable()

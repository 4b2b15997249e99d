"""Which kernels a plan on GPUs gets, and whether its blocks can be compiled."""

from collections.abc import Mapping
from typing import Any

from recipes.spec.architecture import Architecture
from recipes.spec.options import Option, as_typed
from recipes.spec.parts import TE


def transformer_engine_flag(settings: Mapping[str, Any], options: Mapping[str, Option]) -> str | None:
    """The first setting that only Transformer Engine's layers can carry out, as it is typed."""
    if settings["precision"] == "fp8":
        return "--precision fp8"
    changed = (name for name, option in options.items() if option.needs == TE and settings[name] != option.default)
    return next((as_typed(name, settings[name]) for name in changed), None)


def compile_obstacle(settings: Mapping[str, Any], architecture: Architecture) -> tuple[str, str] | None:
    """The option that keeps a block from being compiled as one graph, and the reason."""
    if settings["kernels"] == "te":
        return "kernels", "torch cannot trace Transformer Engine's layers"
    if reason := architecture.compile_obstacle():
        return "init_from", reason
    if settings["tp"] > 1:
        return "tp", "Megatron overlaps its collectives by hand, in a way that torch cannot trace"
    if architecture.expert_dimensions():
        for name in ("ep", "etp"):
            if settings[name] > 1:
                return name, "the number of tokens that ranks exchange changes with every batch"
        if settings["precision"] == "fp32":
            return "precision", "torch compiles the experts' grouped products only in bf16"
    return None

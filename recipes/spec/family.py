"""Model families and their presets.

Families are plug-ins: each module at the top of `recipes` defines `FAMILY`, and is found by its name at run time.
"""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Generic, TypeVar

from recipes.spec.architecture import Architecture
from recipes.spec.faults import did_you_mean, either, refusal, shown
from recipes.spec.options import Option, options_of
from recipes.spec.parts import CPU
from recipes.spec.plan import SHARED_PARTS, A, D

Model = TypeVar("Model", bound=Architecture)
TWIN_DEFAULTS = {"gpu": CPU, "num_gpus": 2, "global_batch_size": 4, "max_steps": 20, "precision": "fp32", "lr": 1e-3}


@dataclass(frozen=True)
class Preset(Generic[A]):
    name: str
    summary: str
    architecture: A
    defaults: Mapping[str, Any]  # by option name
    twin: str | None = None  # the small preset that rehearses this one; None if this is one

    @property
    def is_twin(self) -> bool:
        return self.twin is None


def twin_preset(name: str, summary: str, architecture: Model, **defaults: Any) -> Preset[Model]:
    """A preset of a full model's architecture that is small enough for CPU ranks."""
    return Preset(name, summary, architecture, TWIN_DEFAULTS | defaults)


@dataclass(frozen=True)
class Family(Generic[A, D]):
    name: str  # that of its module
    summary: str
    data: type[D]
    presets: tuple[Preset[A], ...]  # the first is the default in Python
    finetune_defaults: Mapping[str, Any] = field(default_factory=dict)

    @property
    def parts(self) -> dict[str, type]:
        return {**SHARED_PARTS, "data": self.data}

    @property
    def options(self) -> dict[str, Option]:
        return {option.name: option for part in self.parts.values() for option in options_of(part)}

    def preset(self, name: object) -> Preset[A]:
        by_name = {preset.name: preset for preset in self.presets}
        if isinstance(name, str) and name.strip().lower() in by_name:
            return by_name[name.strip().lower()]
        fix = did_you_mean(name if isinstance(name, str) else "", by_name, f"--model {either(by_name)}")
        raise refusal("model", f"--model {shown(name)} is not one of {', '.join(by_name)}", fix)


def family_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules([str(Path(__file__).parents[1])]) if not module.ispkg]


def find_family(name: str) -> Family:
    names = family_names()
    if name not in names:
        raise refusal("family", f"there is no family {shown(name)}", did_you_mean(name, names, f"use {either(names)}"))
    return import_module(f"recipes.{name}").FAMILY

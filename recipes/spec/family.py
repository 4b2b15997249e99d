"""Model families and their presets.

Families are plug-ins: each module at the top of `recipes` defines `FAMILY`, and is found by its name at run time.
Another package names its own in an entry point.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from recipes.spec.architecture import Architecture
from recipes.spec.faults import did_you_mean, either, refusal, shown
from recipes.spec.features.hardware import CPU
from recipes.spec.options import Option, options_of
from recipes.spec.plan import SHARED_PARTS, A, D, Plan

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINTS = "megarecipes.families"
Model = TypeVar("Model", bound=Architecture)
TWIN_DEFAULTS = {"gpu": CPU, "num_gpus": 2, "global_batch_size": 4, "max_steps": 20, "precision": "fp32", "lr": 1e-3}


@dataclass(frozen=True)
class Preset(Generic[A]):
    name: str
    summary: str
    architecture: A
    defaults: Mapping[str, Any]  # by option name
    twin: str | None = None  # the small preset that rehearses this one; None if this is one
    published: str | None = None  # the Hugging Face id of the weights that its fine-tuning starts from
    scheduler: Mapping[str, Any] = field(default_factory=dict)  # what the scheduler's config there says
    by_name_only: bool = False  # never chosen for its size, so that a new preset does not change what a command trains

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
    # For any other model of the library, and then its twin. Their architectures come from --init-from.
    open_presets: tuple[Preset[A], ...] = ()

    @property
    def parts(self) -> dict[str, type]:
        return {**SHARED_PARTS, "data": self.data}

    @cached_property
    def options(self) -> dict[str, Option]:
        return {option.name: option for part in self.parts.values() for option in options_of(part)}

    def preset(self, name: object) -> Preset[A]:
        by_name = {preset.name: preset for preset in (*self.presets, *self.open_presets)}
        if isinstance(name, str) and name.strip().lower() in by_name:
            return by_name[name.strip().lower()]
        by_name = {preset.name: preset for preset in (*self.presets, *self.open_presets[:1])}
        fix = did_you_mean(name if isinstance(name, str) else "", by_name, f"give --model {either(by_name)}", "model")
        raise refusal("model", f"--model {shown(name)} is not one of {', '.join(by_name)}", fix)


def preset_of(plan: Plan) -> Preset:
    """The preset that a plan came from. An open one has the architecture that was read for that plan."""
    preset = (family := find_family(plan.family)).preset(plan.model)
    return replace(preset, architecture=plan.architecture) if preset in family.open_presets else preset


@cache
def built_in_names() -> list[str]:
    return modules_in(Path(__file__).parents[1])


def modules_in(folder: Path) -> list[str]:
    """The names of a package's modules. pkgutil would also look into each of its packages, which is slow."""
    return sorted(path.stem for path in folder.glob("[a-z]*.py"))


def added_families() -> dict[str, "EntryPoint"]:
    """The families of other installed packages, by name. They cannot take a name of ours."""
    from importlib.metadata import entry_points  # too slow for the checking path

    return {each.name: each for each in entry_points(group=ENTRY_POINTS) if each.name not in built_in_names()}


def family_names() -> list[str]:
    return [*built_in_names(), *sorted(added_families())]


def find_family(name: str) -> Family:
    return import_module(f"recipes.{name}").FAMILY if name in built_in_names() else _added_family(name)


@cache
def _added_family(name: str) -> Family:
    if not (entry := added_families().get(name)):
        names = family_names()
        raise refusal("family", f"there is no family {shown(name)}", did_you_mean(name, names, f"use {either(names)}"))
    try:
        loaded = entry.load()
    except Exception as error:
        raise refusal(
            "family", f"{entry.value} does not load: {error!r}", "mend its package, or uninstall it"
        ) from None
    family = getattr(loaded, "FAMILY", loaded)
    if not isinstance(family, Family) or family.name != name or "tiny" not in (each.name for each in family.presets):
        message = f"{entry.value} has no Family that is named {name} and has a preset called tiny"
        raise refusal("family", message, "see docs/adding-a-family.md")
    return family

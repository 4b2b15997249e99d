"""plan.json: a recipe with every default resolved. It is the only thing that a worker reads."""

import json
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Any, get_args

from recipes.files.text import DataError, read_text
from recipes.spec.data import Lengths
from recipes.spec.family import find_family
from recipes.spec.faults import RecipeError, refusal, shown
from recipes.spec.options import options_of
from recipes.spec.plan import Plan
from recipes.stored.migration import upgraded

VERSION = 2
REMAKE = "run the command that made it again"


def plan_as_json(plan: Plan) -> dict[str, Any]:
    return {"version": VERSION, **asdict(plan), "origins": dict(plan.origins)}


def read_plan(path: Path) -> Plan:
    try:
        stored = json.loads(read_text(path))
    except (DataError, ValueError, RecursionError) as error:
        raise refusal("plan", f"cannot read {path}: {error}", REMAKE) from None
    return plan_from_json(stored, path)


def plan_from_json(stored: Any, path: Path) -> Plan:
    version = stored.get("version") if isinstance(stored, dict) else None
    if version not in (1, VERSION):
        message = f"{path} has version {shown(version)}, and this release reads up to {VERSION}"
        raise refusal("plan", message, f"upgrade megarecipes, or {REMAKE}")
    try:
        return _plan(stored if version == VERSION else upgraded(stored))
    except RecipeError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise refusal("plan", f"{path} is not a whole plan ({type(error).__name__}: {error})", REMAKE) from None


def _plan(stored: dict[str, Any]) -> Plan:
    family = find_family(stored["family"])
    preset = family.preset(stored["model"])
    return Plan(
        family=family.name,
        model=preset.name,
        architecture=architecture_from(type(preset.architecture), stored["architecture"]),
        **{name: _part(part, stored.get(name, {})) for name, part in family.parts.items()},
        lengths=Lengths(**{name: value and int(value) for name, value in stored.get("lengths", {}).items()}),
        origins=tuple(stored["origins"].items()),
    )


def _part(part: type, stored: dict[str, Any]) -> Any:
    """Read one part of a plan.

    A field that the plan lacks takes its default, so adding an option needs no new version.
    """
    options = {option.field: option for option in options_of(part)}
    return part(**{name: options[name].accept(value) for name, value in stored.items() if value is not None})


def architecture_from(kind: Any, stored: Any) -> Any:
    if isinstance(stored, list | tuple):
        return tuple(architecture_from(kind, each) for each in stored)
    if not isinstance(stored, dict):
        return stored
    cls: Any = next(member for member in (kind, *get_args(kind)) if is_dataclass(member))
    kinds = {declared.name: declared.type for declared in fields(cls)}
    return cls(**{name: architecture_from(kinds[name], value) for name, value in stored.items()})

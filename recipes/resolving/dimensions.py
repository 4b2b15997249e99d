"""An architecture with other values in its fields, which are named by their paths, as `text.layers`."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, get_args, get_origin

from recipes.spec.architecture import Architecture
from recipes.spec.family import Model
from recipes.spec.faults import Fault, RecipeError, did_you_mean, shown
from recipes.spec.options import BOOLEAN_WORDS, assignments, flag
from recipes.spec.yaml import plain_key

LARGEST = 2**22
MOST_BLOCKS = 4096
KINDS = {
    bool: "true or false",
    int: f"a whole number from 1 to {LARGEST:,}",
    float: "a number above 0 and below 1",
    tuple: "whole numbers with commas",
}


def dimensions(part: Any, prefix: str = "") -> dict[str, Any]:
    """The value of each field, by its path."""
    return {path: value for path, _, value in _leaves(part, prefix)}


def changes(before: Architecture, after: Architecture) -> tuple[str, ...]:
    """The --arch that turns one into the other."""
    if not after.is_resizable:
        return ()
    old = dimensions(before)
    return tuple(assignments({path: value for path, value in dimensions(after).items() if value != old.get(path)}))


def resized(architecture: Model, settings: Mapping[str, Any]) -> Model:
    """Apply --arch, --num-layers and --hidden-size. Raises RecipeError unless the result can be built."""
    wanted = [item.partition("=")[::2] for item in settings["arch"]]
    sizes = [name for name in ("num_layers", "hidden_size") if settings[name]]
    if not wanted and not sizes:
        return architecture
    if not architecture.is_resizable:
        raise RecipeError([Fault("arch", "the sizes of this model follow its config.json", "change them there")])
    kinds = {path: kind for path, kind, _ in _leaves(architecture, "")}
    listed, faults, values = f"use --arch with {', '.join(kinds)}", [], dict[str, Any]()
    for name in sizes:
        if path := architecture.size_fields.get(name):
            wanted.append((path, str(settings[name])))
        else:
            faults.append(Fault("arch", f"this architecture has no one field for {flag(name)}", listed))
    for typed, text in wanted:
        if (path := plain_key(typed)) not in kinds:
            faults.append(
                Fault("arch", f"the architecture has no field {shown(typed)}", did_you_mean(path, kinds, listed))
            )
            continue
        try:
            if values.setdefault(path, value := _value(kinds[path], text.strip().lower())) != value:
                faults.append(Fault("arch", f"{path} is given as {values[path]} and as {value}", "keep one"))
        except (KeyError, ValueError):
            takes = KINDS[_plain(kinds[path])]
            faults.append(Fault("arch", f"{path} takes {takes}, not {shown(text)}", f"give it {takes}"))
    found = _replaced(architecture, values, "")
    faults = faults or [Fault("arch", flaw, "change it with --arch FIELD=VALUE") for flaw in found.flaws()]
    if not faults and (blocks := sum(group.blocks for group in found.groups)) > MOST_BLOCKS:
        faults.append(Fault("arch", f"{blocks:,} blocks are more than the limit of {MOST_BLOCKS:,}", "give it fewer"))
    if faults:
        raise RecipeError(faults)
    return found


def _leaves(part: Any, prefix: str) -> Iterator[tuple[str, Any, Any]]:
    """The path, declared type and value of each field. A tower that is absent has none."""
    for declared in fields(part):
        if is_dataclass(value := getattr(part, declared.name)):
            yield from _leaves(value, f"{prefix}{declared.name}.")
        elif _plain(declared.type) in KINDS:
            yield prefix + declared.name, declared.type, value


def _plain(kind: Any) -> Any:
    """The type without its None, and without its items' type."""
    return tuple if get_origin(kind) is tuple else [*get_args(kind), kind][0]


def _value(kind: Any, text: str) -> Any:
    plain = _plain(kind)
    if text in ("none", "null") and type(None) in get_args(kind):
        return None
    if plain is bool:
        return BOOLEAN_WORDS[text]
    if plain is tuple:
        items = tuple(map(int, text.strip("[]()").split(",")))
        if all(0 <= item <= LARGEST for item in items):
            return items
    elif 0 < (number := plain(text)) < (LARGEST + 1 if plain is int else 1):
        return number
    raise ValueError(text)


def _replaced(part: Any, values: Mapping[str, Any], prefix: str) -> Any:
    new = {}
    for name in (declared.name for declared in fields(part)):
        old = getattr(part, name)
        new[name] = _replaced(old, values, f"{prefix}{name}.") if is_dataclass(old) else values.get(prefix + name, old)
    return replace(part, **new)

"""Fixes as changes of options, and their wording."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from recipes.spec.faults import Change, Fix, either
from recipes.spec.options import as_typed, flag

OR = "; or "


def use(**change: Any) -> Fix:
    return any_of([change])


def one_of(name: str, values: Iterable[object]) -> Fix:
    return any_of([{name: value} for value in values])


def drop(name: str, value: object = None) -> Fix:
    """Unset an option. The `value` of a switch tells which of its two flags was typed."""
    return any_of([{name: None}], {name: value})


def advice(text: str) -> Fix:
    """A fix that no option carries out."""
    return Fix(text, advice=text)


def any_of(changes: Sequence[Change], settings: Mapping[str, Any] | None = None) -> Fix:
    """A fix with several ways. Values of one option stand together, as `--tp 2 or 4`."""
    texts: dict[object, list[str]] = {}
    for place, change in enumerate(changes):
        (name, value), *others = change.items()
        key = name if not others and type(value) in (int, float) else place
        texts[key] = [*texts[key], _number(value)] if key in texts else [_worded(change, settings or {})]
    return Fix(OR.join(map(either, texts.values())), changes)


def _worded(change: Change, settings: Mapping[str, Any]) -> str:
    typed = " ".join(
        f"{flag(name)} {_number(value)}" if type(value) is float else as_typed(name, value)
        for name, value in change.items()
        if value is not None
    )
    dropped = " and ".join(
        as_typed(name, False) if settings.get(name) is False else flag(name.lstrip("-"))
        for name, value in change.items()
        if value is None
    )
    return ", and ".join(filter(None, [typed, dropped and f"drop {dropped}"]))


def _number(value: Any) -> str:
    return f"{value:.6g}" if type(value) is float else str(value)

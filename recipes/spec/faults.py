"""Faults: what is wrong with a recipe, and how to mend it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Self

# A message, its fix, and then any options that it would not hold without, where the user may have left those unset.
Finding = tuple[str, str, *tuple[str, ...]]
Findings = Iterator[Finding]
Change = Mapping[str, Any]  # new values by option, where None unsets one


class Fix(str):
    """The text of a fix, with the data that it stands for: `changes`, any one of which would do.

    `advice` is the part of the text that no option carries out. A guess at what was meant is shown as it is.
    """

    changes: tuple[Change, ...]
    advice: str
    is_guess: bool

    def __new__(cls, text: str, changes: Iterable[Change] = (), advice: str = "", is_guess: bool = False) -> Self:
        fix = super().__new__(cls, text)
        fix.changes, fix.advice, fix.is_guess = tuple(changes), advice, is_guess
        return fix

    def __or__(self, other: str) -> "Fix":
        """This, or another fix, or advice."""
        other = other if isinstance(other, Fix) else Fix(other, advice=other)
        text, advice = ("; or ".join(filter(None, pair)) for pair in [(self, other), (self.advice, other.advice)])
        return Fix(text, self.changes + other.changes, advice, self.is_guess)


@dataclass(frozen=True)
class Fault:
    """One finding of one rule. Warnings have the same shape."""

    rule: str
    message: str
    fix: str
    options: tuple[str, ...] = field(default=(), compare=False, repr=False)  # those of its Finding

    @classmethod
    def of(cls, rule: str, finding: Finding) -> "Fault":
        message, fix, *options = finding
        return cls(rule, message, fix, tuple(options))

    def as_json(self) -> dict[str, str]:
        return {"rule": self.rule, "message": self.message, "fix": str(self.fix)}


class RecipeError(ValueError):
    """A refusal. `faults` lists everything that is wrong."""

    def __init__(self, faults: Iterable[Fault]) -> None:
        self.faults = tuple(faults)
        super().__init__(self.faults)

    def __str__(self) -> str:
        return f"{plural(len(self.faults), 'fault')}, nothing was submitted\n\n{table(self.faults)}"


def refusal(rule: str, message: str, fix: str) -> RecipeError:
    return RecipeError([Fault(rule, message, fix)])


def table(faults: Sequence[Fault]) -> str:
    width = max((len(fault.rule) for fault in faults), default=0)
    return "\n".join(f"  {f.rule:<{width}}  {f.message}\n  {'':<{width}}  fix: {f.fix}" for f in faults)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def either(values: Iterable[object]) -> str:
    """Join values as `a, b or c`."""
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last


def some(items: Sequence[str], most: int = 10) -> str:
    """Join at most `most` items with commas, and say how many are left out."""
    return first_of(items, len(items), most)


def first_of(items: Iterable[str], count: int, most: int = 10) -> str:
    """As `some`, for `count` items that are not in a list."""
    return ", ".join(islice(items, most)) + (f" and {count - most:,} more" if count > most else "")


def shown(value: object, most: int = 60) -> str:
    """A user's value, quoted and cut short."""
    text = "a huge number" if isinstance(value, int) and value.bit_length() > 200 else repr(value)
    return text if len(text) <= most else text[:most] + "..."


def closest(word: str, known: Iterable[str]) -> str | None:
    from difflib import get_close_matches  # an accepted plan has no need of it

    return next(iter(get_close_matches(word[:100].lower(), list(known), n=1, cutoff=0.7)), None)


def did_you_mean(word: str, known: Iterable[str], otherwise: str, option: str | None = None) -> str:
    """The nearest known word, as a question. With `option`, that is a fix which sets it."""
    if not (close := closest(word, known)):
        return otherwise
    return Fix(f"did you mean {close}?", [{option: close}] if option else [], is_guess=True)

"""Faults: what is wrong with a recipe, and how to mend it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches

# A message, its fix, and then any options that it would not hold without, where the user may have left those unset.
Finding = tuple[str, str, *tuple[str, ...]]
Findings = Iterator[Finding]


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
        return {"rule": self.rule, "message": self.message, "fix": self.fix}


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
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def shown(value: object, most: int = 60) -> str:
    """A user's value, quoted and cut short."""
    text = "a huge number" if isinstance(value, int) and value.bit_length() > 200 else repr(value)
    return text if len(text) <= most else text[:most] + "..."


def did_you_mean(word: str, known: Iterable[str], otherwise: str) -> str:
    close = get_close_matches(word[:100].lower(), list(known), n=1, cutoff=0.7)
    return f"did you mean {close[0]}?" if close else otherwise

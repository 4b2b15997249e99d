"""A command line as its flags, each with the words that follow it, so that it can be edited."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from recipes.spec.faults import Change
from recipes.spec.options import Option, as_typed


class Typed(NamedTuple):
    flag: str  # empty for words before the first flag
    values: list[str]
    words: list[str]  # as they were typed


def split(arguments: Sequence[str]) -> list[Typed]:
    found = [Typed("", [], [])]
    for word in arguments:
        flag, equals, value = word.partition("=")
        if re.fullmatch(r"--?[A-Za-z][\w.-]*", flag) and found[-1].words != ["--ab"]:
            found.append(Typed(flag, [value] if equals else [], [word]))
        else:
            found[-1].values.append(word)
            found[-1].words.append(word)
    return found


def with_value(flag: str, value: str) -> list[str]:
    return [f"{flag}={value}"] if value.startswith("-") else [flag, value]


def edited(arguments: Sequence[str], change: Change, option_of: Callable[[Typed], Option | None]) -> list[str]:
    """The arguments with a change made in place, and all else as it was typed.

    A key that is itself a flag is an unknown one. Its value is the flag that was meant, or None to drop it.
    """
    arguments = [word for each in split(arguments) for word in _renamed(each, change)]
    left = {name: value for name, value in change.items() if not name.startswith("-")}
    words: list[str] = []
    for each in split(arguments):
        if (option := option_of(each)) and option.name in change:
            words += _words_for(option.name, left.pop(option.name, None))
        else:
            words += each.words
    return words + [word for name, value in left.items() for word in _words_for(name, value)]


def _renamed(typed: Typed, change: Change) -> list[str]:
    if typed.flag not in change:
        return typed.words
    meant = change[typed.flag]
    return [typed.words[0].replace(typed.flag, meant, 1), *typed.words[1:]] if meant else []


def _words_for(name: str, value: object) -> Iterator[str]:
    if value is not None:
        flag, space, text = as_typed(name, f"{value:.6g}" if type(value) is float else value).partition(" ")
        yield from with_value(flag, text) if space else [flag]

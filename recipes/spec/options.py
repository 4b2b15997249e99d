"""Options. Each is declared once, as a dataclass field; its keyword, flag, help and value checks follow from that."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import Field, dataclass, field, fields
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

from recipes.files.paths import absolute
from recipes.spec.faults import Fault, RecipeError, did_you_mean, either, refusal, shown
from recipes.spec.spellings import meant_by

LARGEST = 2**31 - 1
BOOLEAN_WORDS = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "off", "0"), False
)

# What an option changes, which decides whether a resumed run may have another value:
#   method    how the work is done, and not the losses. It may, and so may a requeued job.
#   nothing   what is recorded or checked, or only other options. It may.
#   course    the losses from here on, as the learning rate does. It may, with a warning.
#   training  what is learned. It may with --allow-changes.
#   model     what a checkpoint holds. It may not.
Affects = Literal["method", "nothing", "course", "training", "model"]


def option(default: Any, help: str, **details: Any) -> Any:
    """Declare a field of a recipe's part as an option. `details` are the optional fields of `Option`."""
    return field(default=default, metadata={"help": help, **details})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_typed(name: str, value: object) -> str:
    """A setting as it is written on the command line."""
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"{flag(name)} {','.join(value) or 'none' if isinstance(value, tuple) else value}"


@dataclass(frozen=True)
class Option:
    name: str  # the keyword; the field's name unless the declaration gives another
    field: str
    kind: type  # bool, int, float, str, or tuple for a list
    default: Any
    help: str
    least: float = 1
    most: float = LARGEST
    choices: tuple[str, ...] = ()
    words: tuple[str, ...] = ()  # that it takes beside numbers
    synonyms: Mapping[str, str] = dataclasses.field(default_factory=dict)  # other words for its choices
    aliases: tuple[str, ...] = ()  # the flags of NeMo's performance scripts
    separator: str | None = None  # between the items of a list that has no choices
    mapping: bool = False  # a list of KEY=VALUE, which may be given as a dict or with commas
    normalize: Callable[[str], str] | None = None  # from text to its stored form
    any_case: bool = False
    negatable: bool = True  # whether a switch has a --no- form
    placeholder: str | None = None  # for its value in --help; follows from its kind when unset
    path: bool = False  # a local path, or the name of something on a model hub
    full_size: bool = False  # suits one size of model, so a rehearsal takes its twin's value instead
    needs: Literal["gpu", "transformer_engine"] | None = None  # for any value but its default
    offered: bool = False  # only by the architectures that list it in `offers`
    affects: Affects = "training"
    # When a resumed run takes its value from the checkpoint, and not from today's defaults.
    inherited: Literal["always", "unless given", "with an adapter"] | None = None

    @property
    def flag(self) -> str:
        return flag(self.name)

    def parse(self, text: str) -> object:
        """The value that command-line text stands for; the text itself, for `accept` to refuse, if it has none."""
        try:
            if self.kind is bool:
                return BOOLEAN_WORDS[text.strip().lower()]
            if self.most > LARGEST and (count := re.fullmatch(r"([\d.]+) ?([kmbt])", text.strip().lower())):  # 1.5B
                return round(float(count[1]) * 1000 ** ("kmbt".index(count[2]) + 1))
            if self.kind is int and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d\d?|\d+\.0*", text.strip()):  # 1e4, 100.0
                return int(number) if (number := float(text)).is_integer() else text
            return self.kind(text) if self.kind in (int, float) else text
        except (KeyError, ValueError, OverflowError):
            return text

    def accept(self, value: object) -> Any:
        """The value in its stored form. Raises RecipeError if this option cannot hold it."""
        if self.kind is bool:
            if not isinstance(value, bool):
                raise self._refusal(value, "on or off", f"{self.flag} or {as_typed(self.name, False)} (True or False)")
            return value
        if isinstance(value, str) and value.strip().lower() in self.words:
            return value.strip().lower()
        if self.kind in (int, float):
            return self._number(value)
        if self.kind is tuple:
            return self._choices(value) if self.choices else self._items(value)
        return self._text(value)

    def _number(self, value: Any) -> float:
        what = "a whole number" if self.kind is int else "a number"
        wanted = f"{what} from {self.least:,} to {self.most:,}" + "".join(f", or {word}" for word in self.words)
        if type(value) not in (int, self.kind) or not self.least <= value <= self.most:
            raise self._refusal(value, wanted, f"give {self.flag} {wanted}")
        return self.kind(value)

    def _choices(self, value: object) -> tuple[str, ...]:
        texts = [value] if isinstance(value, str) else value
        if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
            raise self._refusal(value, "a list", f"list any of {', '.join(self.choices)}, or give none")
        chosen = {self._text(item) for item in " ".join(texts).replace(",", " ").split() if item.lower() != "none"}
        return tuple(choice for choice in self.choices if choice in chosen)

    def _items(self, value: object) -> tuple[str, ...]:
        if self.mapping and isinstance(value, Mapping):
            value = list(assignments(value))
        texts = [self._text(item) for item in (value if isinstance(value, list | tuple) else [value])]
        if self.mapping:
            return tuple(item.strip() for text in texts for item in re.split(r",(?= *[A-Za-z][\w.-]* *=)", text))
        if self.separator is None:
            return tuple(texts)
        return tuple(item.strip() for text in texts for item in text.split(self.separator) if item.strip())

    def _text(self, value: object) -> str:
        text = os.fspath(value) if self.path and isinstance(value, os.PathLike) else value
        if not isinstance(text, str) or not text.strip() or "\0" in text or len(text) > 4096:
            what = either(self.choices) if self.choices else "a path" if self.path else "a name"
            raise self._refusal(value, what, f"give {self.flag} {what}")
        if self.normalize:
            return self.normalize(text)
        if self.path:
            # Workers may start in another folder.
            return str(absolute(text)) if os.path.exists(os.path.expanduser(text)) else text
        if not self.choices and not self.any_case:
            return text
        word = text.strip().lower()
        word = self.synonyms.get(word, word)
        if self.choices and word not in self.choices:
            single = self.name if self.kind is str else None  # a list has other items to keep
            fix = did_you_mean(word, self.choices, f"give {self.flag} {either(self.choices)}", single)
            raise self._refusal(value, either(self.choices), fix)
        return word

    def _refusal(self, value: object, wanted: str, fix: str) -> RecipeError:
        return refusal("value", f"{self.flag} takes {wanted}, not {shown(value)}", fix)


def assignments(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Nested values as `outer.inner=value`, and lists with commas."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from assignments(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={','.join(map(str, value)) if isinstance(value, list | tuple) else value}"


def accept(known: Mapping[str, Option], values: Mapping[str, Any], owner: str) -> tuple[dict[str, Any], list[Fault]]:
    """The valid values in their stored form, and a fault for each of the rest. None stands for unset."""
    given, faults = {}, []
    for name, value in values.items():
        if name not in known:
            meant = meant_by(name, known)
            fix = f"did you mean {meant}?" if meant else "drop it; --help-all lists the options"
            faults.append(Fault("unknown-option", f"{owner} has no option {shown(name)}", fix))
        elif value is not None:
            try:
                given[name] = known[name].accept(value)
            except RecipeError as error:
                faults += error.faults
    return given, faults


def make_part(part: Any, values: Mapping[str, Any]) -> Any:
    """A part from values by option name. Options that are missing take their defaults."""
    return part(**{option.field: values[option.name] for option in options_of(part) if option.name in values})


def as_words(part: Any) -> list[str]:
    """The words of a command line that give a part the values that are not its defaults."""
    words = []
    for each in options_of(part.__class__):
        if (value := getattr(part, each.field)) != each.default:
            values = value if isinstance(value, tuple) else [value]
            words += [as_typed(each.name, value)] if each.kind is bool else [f"{each.flag}={item}" for item in values]
    return words


@cache
def options_of(part: Any) -> tuple[Option, ...]:
    """The options that a dataclass declares. Its own `affects` holds for those that do not say."""
    shared = {"affects": getattr(part, "affects", "training")}
    return tuple(
        Option(**{"name": f.name, **shared, **f.metadata}, field=f.name, kind=_kind(f), default=f.default)
        for f in fields(part)
    )


def _kind(declared: Field) -> Any:
    kind: Any = declared.type
    if isinstance(kind, UnionType):
        (kind,) = (member for member in get_args(kind) if member is not NoneType)
    return get_origin(kind) or kind


TE = "transformer_engine"

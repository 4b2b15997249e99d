"""Checking a large set of chats without examining each.

Chats that have the same fields and roles, and only ordinary text in them, fare alike. So one stands for the others.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from recipes.datasets.files import Flaw
from recipes.datasets.reader import Facts
from recipes.datasets.records import Record
from recipes.datasets.text.forms import ANSWER, ANSWER_KEYS, LIST_KEYS, MEDIUM, PROMPT_KEYS

TEXT_KEYS = frozenset((*PROMPT_KEYS, *ANSWER_KEYS, "system"))
TURN_KEYS = (("role", "content"), ("from", "value"))
JUDGED = ("label", "kto_tag")  # their values count, although they are not used
MARKS = ("<", MEDIUM)  # of images and special tokens
UNLIKE: tuple[object, int, list[str]] = (None, 0, [])  # any other chat


class Skimmer:
    def __init__(self, room: int, looked_for: Iterable[str], length: Callable[[Record], int] | None) -> None:
        """`room` is in tokens. `looked_for` are the texts for which the chat template searches a turn.

        Without `length`, a chat is given the size of the one that stands for it.
        """
        self.room, self.special, self.length = room, {*MARKS, *looked_for}, length

    def outcomes(
        self, records: Iterable[tuple[int, Record | Flaw]], examine: Callable[[int], Facts | Flaw]
    ) -> Iterator[Facts | Flaw]:
        examples: dict[object, Facts] = {}  # the shortest of each shape
        for index, record in records:
            shape, size, others = UNLIKE if isinstance(record, Flaw) else self._shape(record.fields)
            # A token has at least a byte, and the example has at least the markup.
            if (example := examples.get(shape)) and size + example.size < self.room:
                yield (
                    replace(example, size=self.length(record))
                    if self.length and isinstance(record, Record)
                    else example
                )
                continue
            yield (outcome := examine(index))
            is_ordinary = isinstance(outcome, Facts) and outcome.kinds == [ANSWER] and not outcome.notes
            if shape and isinstance(outcome, Facts) and is_ordinary and {*others} <= {*outcome.unused}:
                examples[shape] = outcome if not example or outcome.size < example.size else example

    def _shape(self, fields: dict[str, Any]) -> tuple[object, int, list[str]]:
        """What it shares with chats that fare alike, or None; the bytes of its text; and its other fields."""
        shape: list[object] = []
        texts, others = [], []
        try:
            for name, value in fields.items():
                if value is None or value == "":
                    continue
                shape.append(name)
                if name in LIST_KEYS:
                    shape.append(keys := TURN_KEYS["from" in value[0]])
                    role, content = keys
                    for turn in value:
                        if len(turn) != 2 or type(turn[role]) is not str:
                            return UNLIKE
                        shape.append(turn[role])
                        texts.append(turn[content])
                elif name in TEXT_KEYS:
                    texts.append(value)
                elif name in JUDGED or value in ([], {}) or (isinstance(value, str | bytes) and not value.strip()):
                    return UNLIKE
                else:
                    others.append(name)
            text = "\n".join(texts)
            if not all(map(str.strip, texts)) or any(map(text.__contains__, self.special)):
                return UNLIKE
            return tuple(shape), len(text.encode()), others
        except (LookupError, TypeError, UnicodeError):
            return UNLIKE

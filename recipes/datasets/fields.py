"""A record's fields, which are taken as they are read. What is left was not used, whatever its name."""

from collections.abc import Mapping
from math import isnan
from typing import Any

from recipes.datasets.files import Undecodable, whole_text
from recipes.files.text import EncodingError, decode_text


class Fields:
    def __init__(self, values: Mapping[str, Any], place: str, encoding: str | None = None) -> None:
        self.place, self.encoding = place, encoding
        self.left = {name: value for name, value in values.items() if not _is_blank(value)}

    def take(self, *names: str) -> Any:
        """The first of these fields that the record has, or None."""
        return next((self.left.pop(name) for name in names if name in self.left), None)

    def text(self, *names: str) -> str | None:
        """The first of these fields that holds text or a number. TFRecord has no text, only bytes."""
        name = next((name for name in names if is_text(self.left.get(name))), None)
        if name is None:
            return None
        text = self.left.pop(name)
        try:
            return (
                decode_text(text, self.place, self.encoding)
                if isinstance(text, bytes)
                else whole_text(str(text), self.place)
            )
        except EncodingError as error:
            raise Undecodable(error) from None


def is_text(value: Any) -> bool:
    return isinstance(value, str | bytes | int | float) and not isinstance(value, bool)


def _is_blank(value: Any) -> bool:
    """Tables fill the columns that a row lacks with these."""
    if isinstance(value, str | bytes):
        return not value or value.isspace()
    if isinstance(value, float):
        return isnan(value)
    return value is None or (isinstance(value, list | dict) and not value)

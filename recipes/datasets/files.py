"""Reading files as people save them."""

import contextlib
import json
import os
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from recipes.files.text import DataError, decode_text, read_text

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")
VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm", ".avi", ".gif")
CAPTION_KEYS = ("text", "caption", "prompt", "txt", "image/caption")


class Flaw(DataError):
    """What is wrong with one sample. Flaws that differ only in their place are reported together."""

    def __init__(self, noun: str, problem: str, place: object, fix: str) -> None:
        super().__init__(noun, problem, str(place), fix)

    def __str__(self) -> str:
        return "{} {}: {}; fix: {}".format(*self.args)


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSON Lines file or a JSON list, with their keys in lower case, and where each stands."""
    text = read_text(path)
    decoder, position, line = json.JSONDecoder(), 0, 1
    while (start := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise DataError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
        except (RecursionError, ValueError):
            raise DataError(f"{path}, line {line}: nested too deeply, or holds a huge number") from None
        for index, record in enumerate(value if isinstance(value, list) else [value], start=1):
            place = f"{path.name} record {index}" if isinstance(value, list) else f"{path.name} line {line}"
            if not isinstance(record, dict):
                raise DataError(f"{place}: not a JSON object")
            yield place, lower_keys(record)
        line += text.count("\n", start, position)


def lower_keys(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()}


def first_text(record: Mapping[str, Any], keys: tuple[str, ...]) -> str | None:
    """The first of these fields that holds more than white space. TFRecord has no text, only bytes."""
    for value in map(record.get, keys):
        with contextlib.suppress(ValueError):
            text = decode_text(value) if isinstance(value, bytes) else value
            if isinstance(text, str) and text.strip():
                return text
    return None


def relative_file(folder: Path, name: str) -> Path:
    """The path of a file that a record names.

    It is also found under Windows' separators and macOS's form of accents.
    """
    plain = name.strip().replace("\\", "/")
    spellings = (name, plain, unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain))
    return next((folder / each for each in spellings if os.path.isfile(folder / each)), folder / plain)

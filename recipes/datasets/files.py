"""Reading files as people save them."""

import json
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from recipes.files.text import DataError, EncodingError, read_text
from recipes.spec.data import Data

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")  # the usual ones
VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm", ".avi", ".gif")
CAPTION_KEYS = ("text", "caption", "prompt", "txt", "image/caption")
REENCODE = "save it as UTF-8, or name its encoding, as in --data-encoding cp1252"
MOST_MALFORMED = 1000  # lines of one file
SPACE, NEXT_RECORD = re.compile(r"[ \t\n]*"), re.compile(r"\n(?=\{)|\Z")


class Flaw(DataError):
    """What is wrong with one sample. Flaws that differ only in their place are reported together."""

    def __init__(self, noun: str, problem: str, place: object, fix: str) -> None:
        super().__init__(noun, problem, str(place), fix)

    def __str__(self) -> str:
        return "{} {}: {}; fix: {}".format(*self.args)


class Undecodable(Flaw):
    def __init__(self, error: EncodingError) -> None:
        super().__init__("text", "cannot be decoded", error, REENCODE)


def read_records(path: Path, data: Data) -> Iterator[tuple[str, dict[str, Any]] | Flaw]:
    """The objects of a JSON Lines file or a JSON list, with their keys in lower case, and where each stands.

    A malformed line gives a Flaw. Under --skip-bad, stray bytes are left for `whole_text` to find in their record.
    """
    errors = "surrogateescape" if data.skip_bad and data.data_version > 1 else "strict"
    text = read_text(path, encoding=data.data_encoding, errors=errors)
    decoder, position, line, malformed = json.JSONDecoder(), 0, 1, 0
    while (start := _end_of(SPACE, text, position)) < len(text):
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            malformed += 1
            if malformed > MOST_MALFORMED:
                raise DataError(f"{path}, line {line}: more than {MOST_MALFORMED:,} lines are not valid JSON") from None
            if position == 0 and text[start] == "[":  # no telling where a list's next record starts
                raise DataError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
            value, position = [], _end_of(NEXT_RECORD, text, start)
            yield Flaw("line", "not valid as JSON", f"{path.name} line {line}", "write one whole object on each line")
        except (RecursionError, ValueError):
            raise DataError(f"{path}, line {line}: nested too deeply, or holds a huge number") from None
        for index, record in enumerate(value if isinstance(value, list) else [value], start=1):
            place = f"{path.name} record {index}" if isinstance(value, list) else f"{path.name} line {line}"
            is_object = isinstance(record, dict)
            yield (
                (place, lower_keys(record)) if is_object else Flaw("record", "not a JSON object", place, "make it one")
            )
        line += text.count("\n", start, position)


def _end_of(pattern: re.Pattern, text: str, start: int) -> int:
    return next(pattern.finditer(text, start)).end()


def whole_text(text: str, place: str) -> str:
    """The text, unless it has half an emoji or a stray byte, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Flaw(
            "record", "with a broken character", place, "mend it; stray bytes may need --data-encoding"
        ) from None
    return text


def lower_keys(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()}


def relative_file(folder: Path, name: str) -> Path:
    """The path of a file that a record names.

    It is also found under Windows' separators and macOS's form of accents.
    """
    plain = name.strip().replace("\\", "/")
    spellings = (name, plain, unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain))
    return next((folder / each for each in spellings if os.path.isfile(folder / each)), folder / plain)

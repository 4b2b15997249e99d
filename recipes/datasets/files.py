"""Reading files as people save them."""

import os
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from recipes.files.text import DataError, EncodingError, TooLong

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")  # the usual ones
VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm", ".avi", ".gif")
CAPTION_KEYS = ("text", "caption", "prompt", "txt", "image/caption", "captions", "texts")
REENCODE = "save it as UTF-8, or name its encoding, as in --data-encoding cp1252"


class Flaw(DataError):
    """What is wrong with one sample. Flaws that differ only in their place are reported together."""

    def __init__(self, noun: str, problem: str, place: object, fix: str) -> None:
        super().__init__(f"{noun} {problem}: {place}", fix)
        self.parts = noun, problem, str(place), fix

    def __reduce__(self) -> tuple[Any, ...]:
        return Flaw, self.parts


class Undecodable(Flaw):
    def __init__(self, error: EncodingError) -> None:
        super().__init__("text", "cannot be decoded", error.message, error.fix or REENCODE)


def fix_for(error: DataError, otherwise: str) -> str:
    """What to do about a text file that cannot be read."""
    if isinstance(error, TooLong):
        return "split or remove that record; give images as files, and each record a line of its own"
    return error.fix or REENCODE if isinstance(error, EncodingError) else otherwise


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

"""Reading text as people save it."""

import json
from pathlib import Path

MOST_BYTES = 2**31  # of a text or JSON file, which every rank holds in memory


class DataError(Exception):
    """A file cannot be trained on. The message names it."""


class EncodingError(DataError):
    """Bytes are not text in the encoding that they were read in."""


def read_text(path: Path, most_bytes: int = MOST_BYTES, encoding: str | None = None, errors: str = "strict") -> str:
    try:
        with open(path, "rb") as file:
            # A pipe or a device has no size, so the read is bounded too.
            size = path.stat().st_size if path.is_file() else most_bytes
            if size > most_bytes or len(raw := file.read(size + 1)) > most_bytes:
                raise DataError(f"{path}: larger than the limit of {most_bytes:,} bytes")
    except (OSError, ValueError) as error:
        raise DataError(f"{path}: {error}") from None
    return decode_text(raw, path, encoding, errors)


def decode_text(raw: bytes, place: object, encoding: str | None = None, errors: str = "strict") -> str:
    """Decode by the byte order mark, or else as `encoding` or UTF-8. Nothing is tried after that."""
    marked = json.detect_encoding(raw)
    encoding = encoding if encoding and marked == "utf-8" else marked
    try:
        text = raw.decode(encoding, errors)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise EncodingError(f"{place}, line {line}: not {encoding.upper()}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise EncodingError(f"{place}, line {line}: not text in {encoding.upper()}, for it has a zero byte")
    return text.replace("\r\n", "\n").replace("\r", "\n")

"""Reading text as people save it."""

import codecs
from pathlib import Path

MOST_BYTES = 2**31  # of a text or JSON file, which every rank holds in memory


class DataError(Exception):
    """A file cannot be trained on. The message names it."""


def read_text(path: Path, most_bytes: int = MOST_BYTES) -> str:
    try:
        with open(path, "rb") as file:
            # A pipe or a device has no size, so the read is bounded too.
            size = path.stat().st_size if path.is_file() else most_bytes
            if size > most_bytes or len(raw := file.read(size + 1)) > most_bytes:
                raise DataError(f"{path}: larger than the limit of {most_bytes:,} bytes")
        return decode_text(raw)
    except (OSError, ValueError) as error:
        raise DataError(f"{path}: {error}") from None


def decode_text(raw: bytes) -> str:
    """Decode UTF-8, UTF-16 with a byte order mark, or else Windows' Western code page. Raises ValueError."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = raw.decode("utf-16")
    else:
        try:
            text = raw.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = raw.decode("cp1252")
    if "\0" in text:
        raise ValueError("not text in UTF-8, or in UTF-16 with a byte order mark")
    return text.replace("\r\n", "\n").replace("\r", "\n")

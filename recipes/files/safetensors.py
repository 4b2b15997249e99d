"""The header of a safetensors file. The library gives no offsets, and opens a file only with NumPy or torch."""

import json
from pathlib import Path
from typing import NamedTuple

MOST_HEADER_BYTES = 100_000_000  # the format's own limit


class Entry(NamedTuple):
    """One tensor. `start` and `end` count bytes from the start of the file."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


def read_header(path: Path) -> dict[str, Entry]:
    """The entry of each tensor. Raises OSError, or ValueError if the file does not start with a whole header."""
    text = _header(path)
    length = len(text)
    try:
        return {
            name: Entry(each["dtype"], tuple(each["shape"]), *(8 + length + offset for offset in each["data_offsets"]))
            for name, each in json.loads(text).items()
            if name != "__metadata__"
        }
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(error) from None


def read_metadata(path: Path) -> dict[str, str]:
    """The free text in the header of a file that `read_header` has accepted."""
    return json.loads(_header(path)).get("__metadata__") or {}


def _header(path: Path) -> bytes:
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return file.read(length if length <= MOST_HEADER_BYTES else 0)

"""Megatron's token files: `x.bin` holds the tokens end to end, and `x.idx` says what type they are and how many."""

import os
import struct
from array import array
from dataclasses import dataclass
from pathlib import Path

from recipes.files.text import DataError
from recipes.spec.data import Data, Text

HEADER = struct.Struct("<9sQBQQ")  # magic, version, token type, sequences, documents
TYPE_CODES = {1: "B", 2: "b", 3: "h", 4: "i", 5: "q", 8: "H"}  # Megatron's codes, as those of `array` and NumPy
CHECKED_TOKENS = 1_000_000


@dataclass(frozen=True)
class TokenFile:
    path: Path
    type_code: str
    count: int

    def first_tokens(self) -> array:
        tokens = array(self.type_code)
        with open(self.path, "rb") as file:
            tokens.fromfile(file, min(self.count, CHECKED_TOKENS))
        return tokens


def token_prefix(path: Path) -> str | None:
    """The shared prefix of a .bin and .idx pair, if `path` names either file or the prefix itself."""
    if path.suffix in (".bin", ".idx"):
        return str(path.with_suffix(""))
    return str(path) if not os.path.exists(path) and os.path.exists(f"{path}.bin") else None


def read_token_file(prefix: str) -> TokenFile:
    tokens, index = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
    try:
        with open(index, "rb") as file:
            magic, version, code, sequences, _ = HEADER.unpack(file.read(HEADER.size))
            if magic != b"MMIDIDX\0\0" or version != 1 or code not in TYPE_CODES or not sequences:
                raise DataError(f"{index} is not a Megatron index of tokens")
            file.seek(HEADER.size + 4 * (sequences - 1))  # all the lengths come first, then all the offsets
            (last_length,) = struct.unpack("<i", file.read(4))
            file.seek(8 * (sequences - 1), os.SEEK_CUR)
            (last_offset,) = struct.unpack("<q", file.read(8))
        stored = tokens.stat().st_size
    except OSError as error:
        raise DataError(f"{error.filename or index}: {error.strerror}") from None
    except (struct.error, OverflowError, ValueError):
        raise DataError(f"{index} is cut short") from None
    width = array(TYPE_CODES[code]).itemsize
    if stored != (expected := last_offset + last_length * width) or not stored:
        raise DataError(f"{tokens} has {stored:,} bytes, and {index.name} describes {expected:,}")
    return TokenFile(tokens, TYPE_CODES[code], stored // width)


def has_samples(data: Data) -> bool:
    """Whether the data is made of samples that can be read one by one. Synthetic batches and token files are not."""
    return len(token_files(data)) < len(data.sources)


def token_files(data: Data) -> list[str]:
    return [source.path for source in data.sources if isinstance(data, Text) and token_prefix(Path(source.path))]

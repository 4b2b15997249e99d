"""A cache's own shards: safetensors files that stack each feature, with a checksum for each sample."""

import struct
import zlib
from collections.abc import Mapping
from math import prod
from pathlib import Path

from recipes.datasets.records import WIDTHS, Record, Tensor, damaged, read_at, unreadable
from recipes.files.safetensors import read_header

CHECKSUMS = "crc32"  # 64-bit integers


def checksum(tensors: Mapping[str, Tensor]) -> int:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].data, crc)
    return crc


def read_row(path: Path, row: int) -> Record:
    tensors, offsets = {}, []
    try:
        header = read_header(path)
        (expected,) = struct.unpack("<q", read_at(path, header.pop(CHECKSUMS).start + 8 * row, 8))
        for name, entry in header.items():
            size = prod(entry.shape[1:]) * WIDTHS[entry.dtype]
            offsets.append(entry.start + row * size)
            tensors[name] = Tensor(entry.dtype, entry.shape[1:], read_at(path, offsets[-1], size))
    except OSError as error:
        raise unreadable(path, error) from None
    except (ValueError, LookupError, TypeError):
        raise damaged(path, 0, "cut short, or with a corrupt header") from None
    if checksum(tensors) != expected:
        raise damaged(path, min(offsets, default=0), "with a wrong checksum")
    return Record(f"{path} row {row}", dict(tensors), path.parent)

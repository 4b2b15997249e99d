"""An index's file: blobs, columns of numbers, a checksum for each block of those, and a head in JSON.

It needs neither Arrow nor NumPy, which a check may lack. Opening one takes the same time at any size.
"""

import contextlib
import hashlib
import json
import mmap
import os
import shutil
import struct
import tempfile
import weakref
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from recipes.files.text import DataError

MAGIC, VERSION = b"megarecipes", 1
FOOTER = struct.Struct("<11sBQI")  # the magic, the version, and the head's length and checksum
BLOCK = 2**10  # bytes
AT_ONCE = 8 * BLOCK
BUFFERED = 512  # numbers of a column that is being written
BLOB_ENDS = "blob ends"


class DamagedIndex(DataError):
    pass


class ColumnWriter:
    def __init__(self, code: str, folder: Path) -> None:
        self.pending, self.file = array(code), tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def append(self, value: int) -> None:
        self.pending.append(value)
        if len(self.pending) >= BUFFERED:
            self.flush()

    def extend(self, values: Iterable[int]) -> None:
        if isinstance(values, array) and values.typecode == self.pending.typecode:
            self.flush()
            values.tofile(self.file)
            return
        for value in values:
            self.append(value)

    def flush(self) -> None:
        self.pending.tofile(self.file)
        del self.pending[:]


class Writer:
    """Writes an index as it is found, and holds none of it in memory."""

    def __init__(self, file: IO[bytes], folder: Path) -> None:
        self.file, self.folder, self.blobs = file, folder, 0
        self.columns: dict[str, ColumnWriter] = {}
        self.column(BLOB_ENDS).append(0)

    def column(self, name: str, code: str = "q") -> ColumnWriter:
        """Start a column, whose type is one of the `array` module's codes."""
        self.columns[name] = ColumnWriter(code, self.folder)
        return self.columns[name]

    def add_blob(self, content: bytes) -> None:
        self.file.write(content)
        self.columns[BLOB_ENDS].append(self.file.tell())
        self.blobs += 1

    def finish(self, facts: dict[str, Any]) -> None:
        file, spans = self.file, {}
        for name, column in self.columns.items():
            file.write(bytes(-file.tell() % 8))
            start = file.tell()
            column.flush()
            column.file.seek(0)
            shutil.copyfileobj(column.file, file, AT_ONCE)
            spans[name] = column.pending.typecode, start, file.tell()
        file.write(bytes(-file.tell() % 8))
        size, digest = file.tell(), hashlib.blake2b(json.dumps(facts).encode(), digest_size=8)
        file.flush()
        for start in range(0, size, AT_ONCE):
            digest.update(checksums := _checksums(os.pread(file.fileno(), min(AT_ONCE, size - start), start)))
            file.write(checksums)
        head = json.dumps({"size": size, "digest": digest.hexdigest(), "columns": spans, "facts": facts}).encode()
        file.write(head + FOOTER.pack(MAGIC, VERSION, len(head), zlib.crc32(head)))
        file.flush()

    def close(self) -> None:
        for column in self.columns.values():
            with contextlib.suppress(OSError):  # a full disk, which has been reported
                column.file.close()


class Index:
    """Reads an index. Each block is verified when it is first read, and raises DamagedIndex if it is not sound."""

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        try:
            self._map = memoryview(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ))
            magic, version, length, checksum = FOOTER.unpack(self._map[-FOOTER.size :])
        except (ValueError, struct.error):
            raise self._damaged() from None
        head = self._map[-FOOTER.size - length : -FOOTER.size]
        if (magic, version, checksum) != (MAGIC, VERSION, zlib.crc32(head)):
            raise self._damaged()
        stored = json.loads(bytes(head))
        self.size: int = stored["size"]
        self.digest: str = stored["digest"]  # of all that it holds
        self.facts: dict[str, Any] = stored["facts"]
        self._columns = stored["columns"]
        blocks = -(-self.size // BLOCK)
        if len(self._map) != self.size + 4 * blocks + length + FOOTER.size:
            raise self._damaged()
        self.verified = mmap.mmap(-1, blocks)  # takes memory only where it is written to

    def column(self, name: str) -> "Column":
        code, start, end = self._columns[name]
        return Column(self, start, self._map[start:end].cast(code))

    def blobs(self) -> "Blobs":
        return Blobs(self, self.column(BLOB_ENDS))

    def read(self, start: int, end: int) -> bytes:
        first, last = start // BLOCK, -(-end // BLOCK)
        if self.verified.find(b"\0", first, last) < 0:
            return os.pread(self._descriptor, end - start, start)
        offset = first * BLOCK
        blocks = os.pread(self._descriptor, min(last * BLOCK, self.size) - offset, offset)
        if _checksums(blocks) != self._map[self.size + 4 * first : self.size + 4 * last]:
            with contextlib.suppress(OSError):
                self.path.unlink()  # so that the next start builds it again
            raise self._damaged()
        self.verified[first:last] = b"\1" * (last - first)
        return blocks[start - offset : end - offset]

    def verify(self) -> None:
        for start in range(0, self.size, AT_ONCE):
            self.read(start, min(start + AT_ONCE, self.size))

    def _damaged(self) -> DamagedIndex:
        return DamagedIndex(f"the index {self.path} is damaged", "start again, which builds it anew")


class Column(Sequence[int]):
    def __init__(self, index: Index, start: int, values: memoryview) -> None:
        self.index_file, self.start, self.values, self.width = index, start, values, values.itemsize

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, place: Any) -> Any:
        if type(place) is slice:
            first, end, _ = place.indices(len(self.values))
            return Column(self.index_file, self.start + first * self.width, self.values[first:end])
        value, at = self.values[place], self.start + place % len(self.values) * self.width
        if not self.index_file.verified[at // BLOCK]:
            self.index_file.read(at, at + self.width)
        return value

    def __iter__(self) -> Iterator[int]:
        end = self.start + self.values.nbytes
        for start in range(self.start, end, AT_ONCE):
            yield from array(self.values.format, self.index_file.read(start, min(start + AT_ONCE, end)))


class Blobs(Sequence[bytes]):
    def __init__(self, index: Index, ends: Column) -> None:
        self.index_file, self.ends = index, ends

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, place: Any) -> Any:
        return self.index_file.read(self.ends[place], self.ends[place + 1])


def _checksums(blocks: bytes) -> bytes:
    return b"".join([zlib.crc32(blocks[start : start + BLOCK]).to_bytes(4) for start in range(0, len(blocks), BLOCK)])

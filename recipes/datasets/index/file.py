"""An index's file: an Arrow table of one row, in which each cell is a list of numbers.

Arrow has no checksums, so each list has a second one beside it, with the CRC of each block. The file is mapped, and
opening it takes the same time at any size. pyarrow is imported late, since a check without --data needs none.
"""

import contextlib
import hashlib
import json
import mmap
import tempfile
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

from recipes.files.text import DataError

VERSION = 1
TYPES = {"B": "uint8", "i": "int32", "I": "uint32", "q": "int64"}  # Arrow's, by the `array` module's code
BLOCK = 2**10  # bytes
BUFFERED = 512  # numbers of a column that is being written
BLOBS, BLOB_ENDS = "blobs", "blob ends"


class DamagedIndex(DataError):
    pass


class ColumnWriter:
    """Collects numbers in a temporary file."""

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

    def blocks(self) -> Iterator[bytes]:
        self.flush()
        self.file.seek(0)
        return iter(partial(self.file.read, BLOCK), b"")

    def as_cell(self) -> Any:
        """All the numbers as one Arrow list, without a copy in memory. `pyarrow.array` would import pandas."""
        import pyarrow

        self.flush()
        self.file.flush()
        mapped = mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ) if self.file.tell() else b""
        kind, count = pyarrow.type_for_alias(TYPES[self.pending.typecode]), len(mapped) // self.pending.itemsize
        values = pyarrow.Array.from_buffers(kind, count, [None, pyarrow.py_buffer(mapped)])
        ends = pyarrow.py_buffer(array("q", [0, count]))
        return pyarrow.Array.from_buffers(pyarrow.large_list(kind), 1, [None, ends], children=[values])


class Writer:
    """Writes an index as it is found, and holds none of it in memory."""

    def __init__(self, file: IO[bytes], folder: Path) -> None:
        self.file, self.folder, self.blobs = file, folder, 0
        self.columns: dict[str, ColumnWriter] = {}
        self.column(BLOBS, "B")
        self.column(BLOB_ENDS).append(0)

    def column(self, name: str, code: str = "q") -> ColumnWriter:
        """Start a column, whose type is one of TYPES."""
        self.columns[name] = ColumnWriter(code, self.folder)
        return self.columns[name]

    def add_blob(self, content: bytes) -> None:
        self.columns[BLOBS].file.write(content)
        self.columns[BLOB_ENDS].append(self.columns[BLOBS].file.tell())
        self.blobs += 1

    def finish(self, facts: dict[str, Any]) -> None:
        import pyarrow

        digest = hashlib.blake2b(json.dumps(facts).encode(), digest_size=8)
        for name, column in list(self.columns.items()):
            checksums = self.column(f"{name} CRCs", "I")
            checksums.extend(map(zlib.crc32, column.blocks()))
            for block in checksums.blocks():
                digest.update(block)
        cells = {name: column.as_cell() for name, column in self.columns.items()}
        head = json.dumps({"digest": digest.hexdigest(), "facts": facts})
        table = pyarrow.RecordBatch.from_arrays(list(cells.values()), list(cells))
        schema = table.schema.with_metadata({"head": head, "CRC": _crc_of(head.encode(), table)})
        with pyarrow.ipc.new_file(self.file, schema) as writer:
            writer.write_batch(table)
        self.file.flush()

    def close(self) -> None:
        for column in self.columns.values():
            with contextlib.suppress(OSError):  # a full disk, which has been reported
                column.file.close()


class Index:
    """Reads an index. Each block is verified when it is first read, and raises DamagedIndex if it is not sound."""

    def __init__(self, path: Path) -> None:
        import pyarrow

        self.path = path
        with open(path, "rb") as file:
            try:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                table = pyarrow.ipc.open_file(pyarrow.py_buffer(mapped)).get_batch(0)
                table.validate()
                head = table.schema.metadata[b"head"]
                if table.schema.metadata[b"CRC"] != _crc_of(head, table):
                    raise self.damaged()
            except (pyarrow.ArrowException, OSError, ValueError, LookupError, TypeError, AttributeError):
                raise self.damaged() from None
        self.size = len(mapped)
        self.digest: str = json.loads(head)["digest"]  # of all that it holds
        self.facts: dict[str, Any] = json.loads(head)["facts"]
        numbers = {name: _numbers(table[name].values) for name in table.schema.names}
        self._columns = {
            name: Column(self, values, numbers[f"{name} CRCs"])
            for name, values in numbers.items()
            if not name.endswith(" CRCs")
        }

    def column(self, name: str) -> "Column":
        return self._columns[name]

    def blobs(self) -> "Blobs":
        return Blobs(self.column(BLOBS), self.column(BLOB_ENDS))

    def verify(self) -> None:
        for column in self._columns.values():
            column.verified(0, len(column))

    def damaged(self) -> DamagedIndex:
        return DamagedIndex(f"the index {self.path} is damaged", "start again, which builds it anew")


class Column(Sequence[int]):
    def __init__(self, index: Index, values: memoryview, checksums: memoryview) -> None:
        self._index, self._values, self._checksums = index, values, checksums
        self._per_block = BLOCK // values.itemsize
        self._is_sound = mmap.mmap(-1, len(checksums) + 1)  # takes memory only where it is written to

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, place: Any) -> Any:
        if type(place) is slice:
            return self.verified(*place.indices(len(self))[:2])
        value = self._values[place]
        if not self._is_sound[block := place % len(self._values) // self._per_block]:
            self._verify(block)
        return value

    def __iter__(self) -> Iterator[int]:
        for start in range(0, len(self), self._per_block):
            yield from self[start : start + self._per_block]

    def verified(self, start: int, end: int) -> memoryview:
        for block in range(start // self._per_block, -(-end // self._per_block)):
            if not self._is_sound[block]:
                self._verify(block)
        return self._values[start:end]

    def _verify(self, block: int) -> None:
        if zlib.crc32(self._values[block * self._per_block :][: self._per_block]) != self._checksums[block]:
            with contextlib.suppress(OSError):
                self._index.path.unlink()  # so that the next start builds it again
            raise self._index.damaged()
        self._is_sound[block] = True


class Blobs(Sequence[bytes]):
    def __init__(self, content: Column, ends: Column) -> None:
        self.content, self.ends = content, ends

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, place: Any) -> Any:
        return bytes(self.content.verified(self.ends[place], self.ends[place + 1]))


def _numbers(values: Any) -> memoryview:
    code: Any = next(code for code, name in TYPES.items() if name == str(values.type))
    return memoryview(values.buffers()[1] or b"").cast("B").cast(code)[: len(values)]


def _crc_of(head: bytes, table: Any) -> bytes:
    """Of all but the numbers themselves."""
    shape = [(name, str(table[name].type), len(table[name].values)) for name in table.schema.names]
    return b"%d" % zlib.crc32(head + repr(shape).encode())

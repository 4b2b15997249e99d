"""Single rows of Parquet files.

A row can only be reached by unpacking its row group. So the index has a copy of the rows, in small pieces of Arrow.
"""

import threading
from collections.abc import Iterator, Sequence
from itertools import accumulate, repeat
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet

from recipes.datasets.index.file import Writer
from recipes.datasets.index.progress import progress_bar
from recipes.datasets.index.store import NoRoom, stored

ERRORS = (pyarrow.ArrowException, OSError, ValueError)
PIECE_BYTES, BATCH_BYTES, MOST_BATCH_ROWS = 2**10, 2**22, 1024


class Group(NamedTuple):
    shard: Path
    number: int | None  # among the row groups of a Parquet file
    first: int  # its first row in the file
    rows: int
    size: int = 0  # in bytes, unpacked


def groups_of(shard: Path) -> list[Group]:
    metadata = pyarrow.parquet.read_metadata(shard)
    groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    firsts = list(accumulate((each.num_rows for each in groups), initial=0))
    return [Group(shard, n, firsts[n], each.num_rows, each.total_byte_size) for n, each in enumerate(groups)]


def rows_of(groups: Sequence[Group], state: object, copies: bool) -> tuple["Copied | Unpacked", list[tuple[str, str]]]:
    """A reader of the Parquet among these groups, and a note if it is the slow one for lack of room."""
    if not copies or all(group.number is None for group in groups):
        return Unpacked(groups), []
    try:
        return Copied(groups, state), []
    except NoRoom as error:
        message = f"each shuffled sample of Parquet costs its whole row group, since {error}"
        return Unpacked(groups), [(message, "make room, or point XDG_CACHE_HOME at a larger disk")]


class Copied:
    def __init__(self, groups: Sequence[Group], state: object) -> None:
        self.groups, shards = groups, list(dict.fromkeys(group.shard for group in groups))
        index = stored("parquet", shards, state, self._write, needs=sum(group.size for group in groups))
        self.blobs, self.pieces, self.rows = index.blobs(), index.column("pieces"), index.column("first rows")
        self.failures, self.starts = dict(index.facts["failures"]), dict(index.facts["starts"])
        self._schemas: dict[int, pyarrow.Schema] = {}  # by group
        self._held: tuple[int, range, Any] = (-1, range(0), None)  # a group, some of its rows, and their piece

    def row(self, group: int, row: int) -> pyarrow.RecordBatch:
        if group in self.failures:
            raise ValueError(self.failures[group])
        held, rows, batch = self._held
        if held != group or row not in rows:
            schema_blob, first_row = self.starts[group]
            if group not in self._schemas:
                self._schemas[group] = pyarrow.ipc.read_schema(pyarrow.py_buffer(self.blobs[schema_blob]))
            piece = self.pieces[first_row + row]
            batch = pyarrow.ipc.read_record_batch(pyarrow.py_buffer(self.blobs[piece]), self._schemas[group])
            rows = range(first := self.rows[piece], first + len(batch))
            self._held = group, rows, batch
        return batch.slice(row - rows.start, 1)

    def _write(self, writer: Writer) -> dict[str, Any]:
        """A group's blobs are its schema and its pieces. Each row has its piece, and each blob its first row."""
        pieces, rows, done = writer.column("pieces", "I"), writer.column("first rows", "I"), 0
        starts, failures = [], []
        with progress_bar("unpacking Parquet", sum(group.rows for group in self.groups), "rows") as progress:
            for number, group in enumerate(self.groups):
                starts.append((number, (writer.blobs, first := done)))
                for piece in _pieces(group) if group.number is not None else ():
                    if isinstance(piece, str):
                        failures.append((number, piece))
                        break
                    count, content = piece
                    pieces.extend(repeat(writer.blobs, count))
                    rows.append(done - first)
                    writer.add_blob(content)
                    done += count
                    progress.update(count)
        return {"failures": failures, "starts": starts}


class Unpacked:
    """Reads the files themselves, which is quick only in order."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups, self._lock = groups, threading.Lock()
        self._group, self._rows = -1, range(0)
        self._batch: Any = None
        self._rest: Iterator[pyarrow.RecordBatch] = iter(())

    def row(self, group: int, row: int) -> pyarrow.RecordBatch:
        with self._lock:
            if group != self._group or row < self._rows.start:
                self._rows, self._rest = range(0), _batches(self.groups[group])
            self._group = -1  # until the reading has gone well
            while row not in self._rows:
                self._batch = next(self._rest)
                self._rows = range(self._rows.stop, self._rows.stop + len(self._batch))
            self._group = group
            return self._batch.slice(row - self._rows.start, 1)


def _batches(group: Group) -> Iterator[pyarrow.RecordBatch]:
    size, count = min(max(BATCH_BYTES * group.rows // max(group.size, 1), 1), MOST_BATCH_ROWS), 0
    options = {"page_checksum_verification": True, "buffer_size": 2**16, "pre_buffer": False}
    with pyarrow.parquet.ParquetFile(group.shard, **options) as file:
        for batch in file.iter_batches(size, row_groups=[group.number], use_threads=False):
            count += len(batch)
            yield batch
    if count < group.rows:
        raise ValueError(f"its row group has {count:,} of {group.rows:,} rows")


def _pieces(group: Group) -> Iterator[tuple[int, bytes] | str]:
    """The rows and the bytes of the schema, then of each piece; and last, if the group is damaged, why."""
    try:
        for number, batch in enumerate(_batches(group)):
            schema = pyarrow.schema(map(_without_dictionaries, batch.schema))
            plain = batch if schema.equals(batch.schema) else batch.cast(schema)
            if not number:
                yield 0, schema.serialize().to_pybytes()
            step = max(PIECE_BYTES * len(plain) // max(plain.nbytes, 1), 1)
            for piece in (plain.slice(start, step) for start in range(0, len(plain), step)):
                yield len(piece), piece.serialize().to_pybytes()
    except ERRORS as error:
        yield str(error)


def _without_dictionaries(field: pyarrow.Field) -> pyarrow.Field:
    """Or each piece would need the whole dictionary."""
    kind, types = field.type, pyarrow.types
    if "dictionary<" not in str(kind):
        return field
    if types.is_dictionary(kind):
        return field.with_type(kind.value_type)
    if types.is_struct(kind):
        return field.with_type(pyarrow.struct(map(_without_dictionaries, kind)))
    if types.is_map(kind):
        return field.with_type(pyarrow.map_(*map(_without_dictionaries, (kind.key_field, kind.item_field))))
    return field.with_type(pyarrow.large_list(_without_dictionaries(kind.value_field)))

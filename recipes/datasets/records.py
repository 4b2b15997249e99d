"""What every format is read as: numbered records of named fields."""

import io
import json
import os
import struct
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from recipes.datasets.files import Flaw

WIDTHS = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}  # in bytes, by safetensors' names
REPLACE = "copy or write the file again"


def damaged(path: Path, offset: int, what: str) -> Flaw:
    return Flaw("record", what, f"{path} at byte {offset}", REPLACE)


def unreadable(path: Path, error: OSError) -> Flaw:
    return Flaw("file", "cannot be read", f"{path} ({error.strerror})", REPLACE)


class Tensor(NamedTuple):
    """Little-endian floats in row-major order. Checking one needs neither torch nor NumPy."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes | memoryview


class Blob(io.BytesIO):
    """An image or a clip that is stored inside another file."""

    def __init__(self, data: bytes | memoryview, place: str) -> None:
        super().__init__(data)
        self.place = place

    def __repr__(self) -> str:
        return self.place


class Record(NamedTuple):
    place: str  # where a user finds it
    fields: dict[str, Any]  # by name in lower case
    folder: Path  # that the files it names are relative to


class RecordSource:
    """Numbered records.

    Any record can be read at any time, from any thread. One that cannot be read raises its Flaw.
    """

    suspects: Sequence[int] = ()  # the records that are known to be damaged, without having been read
    notes: Sequence[tuple[str, str]] = ()  # what was left out, and how to have it in
    files: Sequence[Path] = ()  # those that it reads, or that its notes account for

    @property
    def distinct(self) -> int:
        """How many records there are without their repeats, which come after them."""
        return len(self)

    def original(self, index: int) -> int:
        """The record that this one repeats; or itself."""
        return index

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Record:
        raise NotImplementedError


class Listed(RecordSource):
    """Records that are held in memory."""

    def __init__(self, records: Iterable[Record | Flaw]) -> None:
        self.records = list(records)
        self.suspects = [index for index, record in enumerate(self.records) if isinstance(record, Flaw)]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Record:
        if isinstance(record := self.records[index], Flaw):
            raise record
        return record


class Scanned(RecordSource):
    """Shards that must be walked through to find their records. The index stays on disk, in files with no name."""

    def __init__(self, shards: Sequence[Path]) -> None:
        self.shards, self.files, self._count = shards, shards, 0
        self._entries, self._ends = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._ends.write(struct.pack("q", 0))
        self._flaws: dict[int, Flaw] = {}
        for number, shard in enumerate(shards):
            try:
                for entry in self.scan(shard):
                    self._add([number, entry])
            except (Flaw, OSError) as error:  # the rest of the shard counts as one bad record
                flaw = error if isinstance(error, Flaw) else Flaw("file", "cannot be read", error, REPLACE)
                self._flaws[self._count] = flaw
                self._add(None)
        self.suspects = list(self._flaws)
        self._entries.flush()
        self._ends.flush()

    def scan(self, shard: Path) -> Iterable[Any]:
        """For each record, what `read` needs to find it, as JSON's types."""
        raise NotImplementedError

    def read(self, shard: Path, entry: Any) -> Record:
        raise NotImplementedError

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Record:
        if index >= self._count:
            raise IndexError(index)
        if index in self._flaws:
            raise self._flaws[index]
        start, end = struct.unpack("2q", os.pread(self._ends.fileno(), 16, 8 * index))
        number, entry = json.loads(os.pread(self._entries.fileno(), end - start, start))
        return self.read(self.shards[number], entry)

    def _add(self, entry: Any) -> None:
        self._entries.write(json.dumps(entry).encode())
        self._ends.write(struct.pack("q", self._entries.tell()))
        self._count += 1


def media_of(value: Any, place: str) -> list[Any]:
    """The images or clips in a field, each as a Blob or a file's name. Hugging Face stores `bytes` and `path`."""
    if isinstance(value, list):
        return [each for item in value for each in media_of(item, place)]
    if isinstance(value, dict) and value.keys() & {"bytes", "path"}:
        value = value.get("bytes") or value.get("path")
    return [Blob(value, place) if isinstance(value, bytes) else value] if value else []


def read_at(path: Path, offset: int, size: int, start: int | None = None) -> bytes:
    """Read exactly `size` bytes, or raise a Flaw that names `start`, the offset of their record."""
    try:
        with open(path, "rb") as file:
            if offset + size <= os.fstat(file.fileno()).st_size:
                file.seek(offset)
                return file.read(size)
    except OSError as error:
        raise unreadable(path, error) from None
    raise damaged(path, offset if start is None else start, "cut short")

"""What every format is read as: numbered records of named fields."""

import io
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from recipes.datasets.files import Flaw
from recipes.datasets.index.file import Writer
from recipes.datasets.index.parallel import on_all_cores
from recipes.datasets.index.progress import progress_bar
from recipes.datasets.index.stamps import Stamp, digest_of
from recipes.datasets.index.store import stored

WIDTHS = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}  # in bytes, by safetensors' names
MOST_RECORD_BYTES = 2**30  # of a member of a tar file, or a TFRecord
UNREADABLE = "cannot be read"
REPLACE = "copy or write the file again"


def damaged(path: Path, offset: int, what: str) -> Flaw:
    return Flaw("record", what, f"{path} at byte {offset}", REPLACE)


def unreadable(path: Path, error: OSError) -> Flaw:
    return Flaw("file", UNREADABLE, f"{path} ({error.strerror})", REPLACE)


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
    state: object = None  # changes whenever the records do
    stamp: Stamp | None = None  # of their folder, if that has been taken

    def all_files(self) -> Iterator[str | Path]:
        """`files`, and those that are too many to list there."""
        return iter(self.files)

    def many(self, indices: Sequence[int]) -> Iterator[Record | Flaw]:
        """These records, which are in order."""
        for index in indices:
            try:
                yield self[index]
            except Flaw as flaw:
                yield flaw

    @property
    def distinct(self) -> int:
        """How many records there are without their repeats, which come after them."""
        return len(self)

    def original(self, index: int) -> int:
        """The record that this one repeats; or itself."""
        return index

    def part(self, index: int) -> int:
        """Which of its record's samples this one stands for."""
        return 0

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
    """Shards that must be walked through to find their records. That is done once, and kept as an index."""

    def __init__(self, shards: Sequence[Path], settings: object = None) -> None:
        """`settings` are whatever else `scan` goes by."""
        self.shards, self.files, self.state = shards, shards, (digest_of(shards), settings)
        index = stored(
            "shards", (type(self).__name__, shards), self.state, self._write, lambda found: not found.facts["failed"]
        )
        self._entries, self.suspects = index.blobs(), index.column("suspects")

    def scan(self, shard: Path) -> Iterable[Any]:
        """For each record, what `read` needs to find it, as JSON's types."""
        raise NotImplementedError

    def read(self, shard: Path, entry: Any) -> Record:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Record:
        number, entry = json.loads(self._entries[index])
        if number is None:
            raise Flaw(*entry)
        return self.read(self.shards[number], entry)

    def _write(self, writer: Writer) -> dict[str, Any]:
        suspects, failed = writer.column("suspects"), False
        with (
            tempfile.TemporaryDirectory(dir=writer.folder, prefix=".") as folder,
            progress_bar("finding the records of --data", len(self.shards), "shards") as progress,
        ):
            scans = on_all_cores(
                lambda number: self._scan_to(Path(folder, str(number)), number), range(len(self.shards))
            )
            for listing, flaw in scans:
                with open(listing, "rb") as lines:
                    for line in lines:
                        writer.add_blob(line)
                listing.unlink()
                if flaw:  # the rest of the shard counts as one bad record
                    suspects.append(writer.blobs)
                    writer.add_blob(json.dumps([None, flaw.parts]).encode())
                    failed |= flaw.parts[1] == UNREADABLE
                progress.update(1)
        return {"failed": failed}  # then the next command tries again

    def _scan_to(self, listing: Path, number: int) -> tuple[Path, Flaw | None]:
        with open(listing, "w") as lines:
            entries = iter(self.scan(self.shards[number]))
            while True:
                try:
                    entry = next(entries)
                except StopIteration:
                    return listing, None
                except (Flaw, OSError) as error:
                    return listing, error if isinstance(error, Flaw) else Flaw("file", UNREADABLE, error, REPLACE)
                lines.write(json.dumps([number, entry]) + "\n")


def media_of(value: Any, place: str) -> list[Any]:
    """The images or clips in a field, each as a Blob or a file's name. Hugging Face stores `bytes` and `path`."""
    if isinstance(value, list):
        return [each for item in value for each in media_of(item, place)]
    if isinstance(value, dict) and value.keys() & {"bytes", "path"}:
        value = value.get("bytes") or value.get("path")
    return [Blob(value, place) if isinstance(value, bytes) else value] if value else []


def start_of(file: Path | Blob) -> bytes:
    """Enough of an image or a clip to tell it from others: its size, and its first MiB."""
    if isinstance(file, Blob):
        return len(content := file.getvalue()).to_bytes(8) + content[: 2**20]
    size = os.path.getsize(file)
    return size.to_bytes(8) + read_at(file, 0, min(size, 2**20))


def read_at(path: Path, offset: int, size: int, start: int | None = None) -> bytes:
    """Read exactly `size` bytes, or raise a Flaw that names `start`, the offset of their record."""
    try:
        with open(path, "rb") as file:
            if offset + size <= os.fstat(file.fileno()).st_size:
                if size > MOST_RECORD_BYTES:
                    problem = f"above the limit of {MOST_RECORD_BYTES >> 30} GiB"
                    raise Flaw("record", problem, f"{path} at byte {offset}", "shorten or remove each")
                file.seek(offset)
                return file.read(size)
    except OSError as error:
        raise unreadable(path, error) from None
    raise damaged(path, offset if start is None else start, "cut short")

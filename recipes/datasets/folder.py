"""A folder of images or clips with captions: `x.png` beside `x.txt`, or a table that lists both."""

import json
import os
import re
from array import array
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recipes.datasets import files
from recipes.datasets.captions import CLASS_NAME, REGULARISATION
from recipes.datasets.fields import Fields
from recipes.datasets.files import Flaw
from recipes.datasets.formats import in_listed_order, splits_note
from recipes.datasets.index.file import Writer
from recipes.datasets.index.progress import progress_bar
from recipes.datasets.index.scratch import key_of, path_of, scratch
from recipes.datasets.index.stamps import Stamp, folders_below, suffix_of
from recipes.datasets.index.store import stored
from recipes.datasets.json_records import read_records
from recipes.datasets.records import Record, RecordSource
from recipes.datasets.subsets import Subset, Subsets
from recipes.datasets.tables import read_rows
from recipes.files.text import DataError
from recipes.spec.data import Captioned
from recipes.spec.faults import first_of, plural, refusal, some

if TYPE_CHECKING:
    from sqlite3 import Connection

TABLES = ("metadata.jsonl", "metadata.csv", "metadata.tsv")
CAPTIONS = (".caption", ".txt")  # the last wins
FILE_KEYS = ("file_name", "filename", "file", "image", "video", "path", "image_path", "video_path")
USUAL_SUFFIXES = files.IMAGE_SUFFIXES + files.VIDEO_SUFFIXES
# The folders that Hugging Face takes for splits.
TRAINING, HELD_OUT = (
    {"train", "training"},
    {"test", "testing", "eval", "evaluation", "val", "valid", "validation", "dev"},
)
MASK_FILE = "Mask file"  # in capitals, which no field of a user's has
MASK = re.compile(rb"(.+)(-masklabel|[-_.]mask)\.png", re.IGNORECASE)  # the first is OneTrainer's


def is_loose(folder: Path) -> bool:
    """Whether the folder holds an image or a clip that has a caption file or a table.

    If so, any archive there is not the data.
    """
    for parent, names in folders_below(folder):
        has_table = any(os.path.exists(f"{each}/{name}") for each in (folder, parent) for name in TABLES)
        for name in names:
            if (suffix := suffix_of(name)) in USUAL_SUFFIXES and (
                has_table or os.path.exists(f"{parent}/{name[: -len(suffix)]}.txt")
            ):
                return True
    return False


class Folder(RecordSource):
    """The images or clips of a folder: all of them, then those that are repeated, and so on.

    Each record has the field `file`, and a table's columns, a `caption_file` or its folder's CLASS_NAME.
    It may have a MASK_FILE.
    """

    def __init__(self, data: Captioned, suffixes: Collection[str], stamp: Stamp) -> None:
        self.folder, self.stamp = data.location, stamp
        settings = data.data_encoding, data.skip_bad, bool(data.trigger), data.frame_count > 1
        # The formats that Pillow reads may differ between here and the nodes. Only those in the folder matter.
        self.state = stamp.digest, settings, sorted(set(suffixes) & set(stamp.suffixes))
        index = stored(
            "folder", (self.folder, settings), self.state, lambda writer: _Listing(data, suffixes).write(writer)
        )
        self._blobs, self._originals, facts = index.blobs(), index.column("originals"), index.facts
        self._count, self.suspects = facts["count"], range(facts["count"] - facts["flaws"], facts["count"])
        self.repeats: dict[str, int] = facts["repeats"]  # by folder, where there is more than one
        self.masks: int = facts["masks"]
        self.files, self.notes = list(map(Path, facts["tables"])), list(map(tuple, facts["notes"]))

    @property
    def distinct(self) -> int:
        return self._count

    def original(self, index: int) -> int:
        return index if index < self._count else self._originals[index - self._count]

    def __len__(self) -> int:
        return self._count + len(self._originals)

    def __getitem__(self, index: int) -> Record:
        found = json.loads(self._blobs[self.original(index)])
        if isinstance(found, list):
            raise Flaw(*found)
        paths = {name: Path(path) for name, path in found["paths"].items()}
        return Record(found["place"], found["fields"] | paths, self.folder)

    def all_files(self) -> Iterator[str | Path]:
        yield from self.files
        yield from (path_of(self._blobs[number]) for number in range(self._count, len(self._blobs)))

    def named_files(self) -> Iterator[str]:
        """The image or clip of each record, and its caption file."""
        for number in range(self.suspects.start):  # type: ignore[attr-defined]
            yield from json.loads(self._blobs[number])["paths"].values()


class _Listing:
    """Writes a folder's index: a blob for each record, in the order of their files, then one for each file left out."""

    def __init__(self, data: Captioned, suffixes: Collection[str]) -> None:
        self.data, self.folder, self.suffixes = data, data.location, suffixes
        self.tables: list[Path] = []
        self.named_like_masks: list[tuple[bytes, bytes]] = []  # each with the stem of its image
        self.subsets, self.masks = Subsets(self.folder, data.data_encoding), 0

    def write(self, writer: Writer) -> dict[str, Any]:
        with (
            progress_bar(f"listing {self.folder}", None, "files") as self.progress,
            scratch(
                "media (file BLOB PRIMARY KEY) WITHOUT ROWID",
                "captions (stem BLOB, rank INT, file BLOB, PRIMARY KEY (stem, rank, file)) WITHOUT ROWID",
                "covers (file BLOB PRIMARY KEY) WITHOUT ROWID",
                "held_out (file BLOB PRIMARY KEY) WITHOUT ROWID",
                "masks (stem BLOB PRIMARY KEY, file BLOB) WITHOUT ROWID",
                "listed (file BLOB, number INT, place BLOB, record BLOB, PRIMARY KEY (file, number)) WITHOUT ROWID",
                "flaws (record BLOB)",
            ) as database,
        ):
            self._find_files(database)
            self._find_masks(database)
            self._drop_covers(database)
            facts = self._write_records(writer, self._listed(database) if self.tables else self._beside(database))
            count = writer.blobs
            for (flaw,) in database.execute("SELECT record FROM flaws"):
                writer.add_blob(flaw)
            tables = list(map(str, filter(None, [*self.tables, self.subsets.file])))
            facts |= {"count": writer.blobs, "flaws": writer.blobs - count, "tables": tables, "masks": self.masks}
            return facts | {"notes": [*self._write_left_out(writer, database), *self.subsets.notes()]}

    def _find_files(self, database: "Connection") -> None:
        has_training = any(
            self._parts(parent) & TRAINING and next(names, None) for parent, names in folders_below(self.folder)
        )
        for parent, names in folders_below(self.folder):
            is_held_out = has_training and self._parts(parent) & HELD_OUT and not self._parts(parent) & TRAINING
            is_listed = self.subsets.of(parent) is not None  # the check names the others as unused
            for name in names:
                path, suffix = os.path.join(parent, name).removeprefix("./"), suffix_of(name)
                if is_held_out:
                    database.execute("INSERT INTO held_out VALUES (?)", [key_of(path)])
                elif suffix in self.suffixes and is_listed:
                    database.execute("INSERT INTO media VALUES (?)", [key := key_of(path)])
                    if "mask" in name.lower() and (mask := MASK.fullmatch(key)):
                        self.named_like_masks.append((key, mask[1]))
                elif suffix in CAPTIONS:
                    row = key_of(path[: -len(suffix)]), CAPTIONS.index(suffix), key_of(path)
                    database.execute("INSERT INTO captions VALUES (?, ?, ?)", row)
                elif name.lower() in TABLES:
                    self.tables.append(Path(path))
                self.progress.update(1)
        self.tables.sort(key=in_listed_order)
        in_folder = Counter(table.parent for table in self.tables)
        if twice := [str(table) for table in self.tables if in_folder[table.parent] > 1]:
            raise refusal("data", f"{some(twice)} describe the same folder", "keep one")

    def _find_masks(self, database: "Connection") -> None:
        """A mask is named after an image, and has no caption of its own."""
        for key, stem in self.named_like_masks:
            has_caption = database.execute("SELECT 1 FROM captions WHERE stem = ?", [key[: -len(".png")]]).fetchone()
            image = database.execute(
                "SELECT 1 FROM media WHERE file > ? AND file < ? AND file != ?", [stem + b".", stem + b"/", key]
            )
            if image.fetchone() and not has_caption:
                database.execute("INSERT OR REPLACE INTO masks VALUES (?, ?)", [stem, key])
                database.execute("DELETE FROM media WHERE file = ?", [key])
                self.masks += 1

    def _drop_covers(self, database: "Connection") -> None:
        """An image with the name of a clip is its cover, and no sample."""
        if self.data.frame_count == 1 or not self.data.buckets or self.tables:
            return
        keys = (key for (key,) in database.execute("SELECT file FROM media"))
        stems = [key[: key.rindex(b".")] for key in keys if suffix_of(path_of(key)) in files.VIDEO_SUFFIXES]
        covers = ([stem + each.encode()] for stem in stems for each in files.IMAGE_SUFFIXES)
        database.executemany("INSERT OR IGNORE INTO covers SELECT file FROM media WHERE file = ?", covers)
        database.execute("DELETE FROM media WHERE file IN covers")

    def _parts(self, parent: str) -> set[str]:
        return set(os.path.relpath(parent, self.folder).lower().split("/"))

    def _listed(self, database: "Connection") -> Iterator[tuple[bytes, Subset]]:
        rows = ((table, row) for table in self.tables for row in self._rows(table))
        for number, (table, row) in enumerate(rows):
            try:
                file, fields = _file_and_fields(row, table.parent)
            except Flaw as flaw:
                database.execute("INSERT INTO flaws VALUES (?)", [json.dumps(flaw.parts).encode()])
            else:
                blob = self._blob(database, {"file": str(file)}, fields)
                entry = key_of(file), number, key_of(os.path.abspath(file)), blob
                database.execute("INSERT INTO listed VALUES (?, ?, ?, ?)", entry)
            self.progress.update(1)
        query = "SELECT record, file FROM listed WHERE file NOT IN held_out ORDER BY file, number"
        for record, file in database.execute(query):
            if subset := self.subsets.of(os.path.dirname(path_of(file))) if self.subsets.file else Subset():
                yield record, subset

    def _rows(self, table: Path) -> Iterator[tuple[Any, ...] | Flaw]:
        is_json = table.suffix.lower() == ".jsonl"
        try:
            yield from (
                read_records(table, self.data) if is_json else read_rows(table, FILE_KEYS, self.data.data_encoding)
            )
        except DataError as error:
            fix = "write one JSON object on each line" if is_json else "head it file_name,text and quote each caption"
            raise refusal("data", f"cannot read {error.message}", files.fix_for(error, fix)) from None

    def _beside(self, database: "Connection") -> Iterator[tuple[bytes, Subset]]:
        query = "SELECT file FROM captions WHERE stem = ? ORDER BY rank DESC, file DESC LIMIT 1"
        for (key,) in database.execute("SELECT file FROM media ORDER BY file"):
            stems = key[: key.rindex(b".")], key  # x.txt or x.png.txt
            caption = next(filter(None, (database.execute(query, [stem]).fetchone() for stem in stems)), None)
            path = path_of(key)
            subset = self.subsets.of(os.path.dirname(path)) or Subset()
            fields: dict[str, Any] = {REGULARISATION: True} if subset.is_regularisation else {}
            if caption:
                yield self._blob(database, {"file": path, "caption_file": path_of(caption[0])}, fields), subset
            elif subset.caption or self.data.trigger or suffix_of(path) in USUAL_SUFFIXES:  # and not an icon
                yield self._blob(database, {"file": path}, fields | {CLASS_NAME: subset.caption}), subset
            self.progress.update(1)

    def _blob(self, database: "Connection", paths: dict[str, str], fields: dict[str, Any]) -> bytes:
        query, stem = "SELECT file FROM masks WHERE stem = ?", key_of(os.path.splitext(paths["file"])[0])
        if self.masks and (mask := database.execute(query, [stem]).fetchone()):
            paths = paths | {MASK_FILE: path_of(mask[0])}
        return json.dumps({"place": self._place(paths["file"]), "paths": paths, "fields": fields}).encode()

    def _place(self, path: str) -> str:
        below = path.removeprefix(f"{self.folder}/")
        return below if below != path and ".." not in below else os.path.relpath(path, self.folder)

    def _write_records(self, writer: Writer, records: Iterator[tuple[bytes, Subset]]) -> dict[str, Any]:
        repeats, repeated, counts = {}, array("q"), array("H")
        for record, subset in records:
            if subset.repeats > 1:
                repeats[subset.name] = subset.repeats
                repeated.append(writer.blobs)
                counts.append(subset.repeats)
            writer.add_blob(record)
        originals = writer.column("originals")
        for turn in range(1, max(counts, default=1)):
            originals.extend(number for number, count in zip(repeated, counts, strict=True) if count > turn)
        return {"repeats": repeats}

    def _write_left_out(self, writer: Writer, database: "Connection") -> Iterator[tuple[str, str]]:
        def write(query: str) -> tuple[int, str]:
            before = writer.blobs
            for (file,) in database.execute(query):
                writer.add_blob(file)
            count = writer.blobs - before
            return count, first_of((self._place(path_of(file)) for (file,) in database.execute(query)), count)

        if self.tables:
            count, names = write("SELECT file FROM media WHERE file NOT IN (SELECT place FROM listed) ORDER BY file")
            if count:
                message = f"{self.tables[0].name} leaves out {plural(count, 'file')}: {names}"
                yield message, "list them, to train on them"
        count, names = write("SELECT file FROM covers ORDER BY file")
        if count:
            yield f"{plural(count, 'image')} with the name of a clip, left out: {names}", "none, or rename them"
        count, names = write("SELECT file FROM held_out ORDER BY file")
        if count:
            yield splits_note(count, names)


def _file_and_fields(row: tuple[Any, ...] | Flaw, folder: Path) -> tuple[Path, dict[str, Any]]:
    if isinstance(row, Flaw):
        raise row
    fields = Fields(row[1], row[0])
    if not (name := fields.text(*FILE_KEYS)):
        raise Flaw("record", "without a file_name", fields.place, "add it, or remove the line")
    left = {name: str(value) if isinstance(value, float) else value for name, value in fields.left.items()}
    return files.relative_file(folder, name), left

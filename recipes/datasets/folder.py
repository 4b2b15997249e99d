"""A folder of images or clips with captions: `x.png` beside `x.txt`, or a table that lists both."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from recipes.datasets import files
from recipes.datasets.captions import CLASS_NAME
from recipes.datasets.fields import Fields
from recipes.datasets.files import Flaw
from recipes.datasets.formats import leave_out_splits
from recipes.datasets.records import Listed, Record
from recipes.datasets.tables import read_rows
from recipes.files.paths import visible_files
from recipes.files.text import DataError, EncodingError
from recipes.spec.data import Captioned
from recipes.spec.faults import plural, refusal, some

TABLES = ("metadata.jsonl", "metadata.csv", "metadata.tsv")
FILE_KEYS = ("file_name", "filename", "file", "image", "video", "path", "image_path", "video_path")
USUAL_SUFFIXES = files.IMAGE_SUFFIXES + files.VIDEO_SUFFIXES
# The folders that Hugging Face takes for splits.
TRAINING, HELD_OUT = (
    {"train", "training"},
    {"test", "testing", "eval", "evaluation", "val", "valid", "validation", "dev"},
)
# kohya's folders are called `10_a kettle`: the repeats, and the caption of images that have none. 2024_ is a year.
KOHYA = re.compile(r"([1-9]\d{0,2})_(.+)")


def is_loose(folder: Path) -> bool:
    """Whether the folder holds an image or a clip that has a caption file or a table.

    If so, any archive there is not the data.
    """
    return any(
        path.with_suffix(".txt").exists()
        or any((parent / name).exists() for parent in (folder, path.parent) for name in TABLES)
        for path in visible_files(folder)
        if path.suffix.lower() in USUAL_SUFFIXES
    )


class Folder(Listed):
    """The images or clips of a folder, each as often as it is repeated.

    Each record has the field `file`, and a table's columns, a `caption_file` or its folder's CLASS_NAME.
    """

    def __init__(self, data: Captioned, suffixes: Collection[str]) -> None:
        self.folder, self.data = data.location, data
        found, held_out = self._split(list(visible_files(self.folder)))
        media = [path for path in found if path.suffix.lower() in suffixes]
        tables = [path for path in found if path.name.lower() in TABLES]
        in_folder = Counter(table.parent for table in tables)
        if twice := [str(table) for table in tables if in_folder[table.parent] > 1]:
            raise refusal("data", f"{some(twice)} describe the same folder", "keep one")
        flaws: list[Flaw] = []
        listed = (
            [each for table in tables for each in self._listed(table, flaws)] if tables else self._beside(media, found)
        )
        kept = sorted((each for each in listed if each["file"] not in held_out), key=lambda each: each["file"])
        records = [Record(os.path.relpath(each["file"], self.folder), each, self.folder) for each in kept]
        self.repeats: dict[str, int] = {}  # by folder, where there is more than one
        super().__init__([*(records if tables else self._repeated(records)), *flaws])
        self._numbers = {id(record): number for number, record in enumerate(records)}
        named = {record.place for record in records}
        unlisted = {
            name: path for path in media if tables and (name := os.path.relpath(path, self.folder)) not in named
        }
        self.files = [*tables, *unlisted.values()]
        if unlisted:
            message = f"{tables[0].name} leaves out {plural(len(unlisted), 'file')}: {some(list(unlisted))}"
            self.notes = [(message, "list them, to train on them")]
        if held_out:
            leave_out_splits(self, list(held_out), self.folder)

    @property
    def distinct(self) -> int:
        return len(self._numbers) if self.repeats else len(self)

    def original(self, index: int) -> int:
        return self._numbers.get(id(self.records[index]), index)

    def named_files(self) -> list[Path]:
        """The image or clip of each record, and its caption file."""
        values = (value for record in self.records if isinstance(record, Record) for value in record.fields.values())
        return [value for value in values if isinstance(value, Path)]

    def _split(self, found: list[Path]) -> tuple[list[Path], set[Path]]:
        """The files to train on, and those of the splits that are held out beside a folder called train."""
        parts = {
            each: set(each.relative_to(self.folder).as_posix().lower().split("/")) for each in {p.parent for p in found}
        }
        if self.data.data_version == 1 or not any(names & TRAINING for names in parts.values()):
            return found, set()
        held_out = {path for path in found if parts[path.parent] & HELD_OUT and not parts[path.parent] & TRAINING}
        return [path for path in found if path not in held_out], held_out

    def _listed(self, table: Path, flaws: list[Flaw]) -> Iterator[dict[str, Any]]:
        is_json, encoding = table.suffix.lower() == ".jsonl", self.data.data_encoding
        try:
            for row in files.read_records(table, self.data) if is_json else read_rows(table, FILE_KEYS, encoding):
                try:
                    yield _with_file(row, table.parent)
                except Flaw as flaw:
                    flaws.append(flaw)
        except DataError as error:
            fix = "write one JSON object on each line" if is_json else "head it file_name,text and quote each caption"
            raise refusal(
                "data", f"cannot read {error}", files.REENCODE if isinstance(error, EncodingError) else fix
            ) from None

    def _beside(self, media: list[Path], found: list[Path]) -> list[dict[str, Any]]:
        suffixes = (".txt",) if self.data.data_version == 1 else (".caption", ".txt")  # the last wins
        texts = {path.with_suffix(""): path for each in suffixes for path in found if path.suffix.lower() == each}
        listed: list[dict[str, Any]] = []
        for path in media:
            caption_file = texts.get(path.with_suffix("")) or texts.get(path)  # x.txt or x.png.txt
            name = kohya[2] if not caption_file and (kohya := self._kohya(path)) else None
            if caption_file or name or self.data.trigger or path.suffix.lower() in USUAL_SUFFIXES:  # and not an icon
                listed.append({"file": path, "caption_file": caption_file, CLASS_NAME: name})
        return listed

    def _kohya(self, path: Path) -> re.Match | None:
        return KOHYA.fullmatch(path.parent.name) if self.data.data_version > 1 else None

    def _repeated(self, records: list[Record]) -> Iterator[Record]:
        """All of the records, then those that are repeated, and so on."""
        counted = []
        for record in records:
            count = int(kohya[1]) if (kohya := self._kohya(record.fields["file"])) else 1
            counted.append((record, count))
            if count > 1:
                self.repeats[record.fields["file"].parent.name] = count
        while counted:
            yield from (record for record, _ in counted)
            counted = [(record, count - 1) for record, count in counted if count > 1]


def _with_file(row: tuple[str, dict[str, Any]] | Flaw, folder: Path) -> dict[str, Any]:
    if isinstance(row, Flaw):
        raise row
    fields = Fields(row[1], row[0])
    if not (name := fields.text(*FILE_KEYS)):
        raise Flaw("record", "without a file_name", fields.place, "add it, or remove the line")
    return fields.left | {"file": files.relative_file(folder, name)}

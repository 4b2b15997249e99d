"""A folder of images or clips with captions: `x.png` beside `x.txt`, or a table that lists both."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from recipes.datasets import files
from recipes.datasets.files import Flaw
from recipes.datasets.records import Listed, Record
from recipes.datasets.tables import read_rows
from recipes.files.paths import visible_files
from recipes.files.text import DataError
from recipes.spec.faults import plural, refusal, some

TABLES = ("metadata.jsonl", "metadata.csv", "metadata.tsv")
FILE_KEYS = ("file_name", "filename", "file", "image", "video", "path", "image_path", "video_path")


def is_loose(folder: Path) -> bool:
    """Whether the folder holds an image or a clip that has a caption file or a table.

    If so, any archive there is not the data.
    """
    return any(
        path.with_suffix(".txt").exists()
        or any((parent / name).exists() for parent in (folder, path.parent) for name in TABLES)
        for path in visible_files(folder)
        if path.suffix.lower() in files.IMAGE_SUFFIXES + files.VIDEO_SUFFIXES
    )


class Folder(Listed):
    """The images or clips of a folder.

    Each record has the field `file`, and its caption as `text` or in `caption_file`.
    """

    def __init__(self, folder: Path, suffixes: tuple[str, ...]) -> None:
        found = list(visible_files(folder))
        media = [path for path in found if path.suffix.lower() in suffixes]
        tables = [path for path in found if path.name.lower() in TABLES]
        in_folder = Counter(table.parent for table in tables)
        if twice := [str(table) for table in tables if in_folder[table.parent] > 1]:
            raise refusal("data", f"{some(twice)} describe the same folder", "keep one")
        flaws: list[Flaw] = []
        fields = [each for table in tables for each in _listed(table, flaws)] if tables else _beside(media, found)
        records = [Record(os.path.relpath(each["file"], folder), each, folder) for each in fields]
        super().__init__([*sorted(records, key=lambda record: record.fields["file"]), *flaws])
        named = {record.place for record in records}
        if unlisted := [name for path in media if (name := os.path.relpath(path, folder)) not in named]:
            message = f"{tables[0].name} leaves out {plural(len(unlisted), 'file')}: {some(unlisted)}"
            self.notes = [(message, "list them, to train on them")]


def _listed(table: Path, flaws: list[Flaw]) -> Iterator[dict]:
    is_json = table.suffix.lower() == ".jsonl"
    try:
        for place, row in files.read_records(table) if is_json else read_rows(table, FILE_KEYS):
            if name := files.first_text(row, FILE_KEYS):
                path = files.relative_file(table.parent, name)
                yield {"file": path, "text": files.first_text(row, files.CAPTION_KEYS)}
            else:
                flaws.append(Flaw("record", "without a file_name", place, "add it, or remove the line"))
    except DataError as error:
        fix = "write one JSON object on each line" if is_json else "head it file_name,text and quote each caption"
        raise refusal("data", f"cannot read {error}", fix) from None


def _beside(media: list[Path], found: list[Path]) -> list[dict]:
    texts = {path.with_suffix(""): path for path in found if path.suffix.lower() == ".txt"}  # x.txt or x.png.txt
    return [{"file": path, "caption_file": texts.get(path.with_suffix("")) or texts.get(path)} for path in media]

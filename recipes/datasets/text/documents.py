"""Finding the records of a language model's data, and the files that they name."""

import contextlib
import os
from dataclasses import replace
from itertools import islice
from pathlib import Path

from recipes.datasets import files
from recipes.datasets.fields import Fields
from recipes.datasets.files import Flaw
from recipes.datasets.formats import is_marked, leave_out_splits, open_shards, training_split
from recipes.datasets.index.stamps import files_below, suffix_of
from recipes.datasets.indexed import token_prefix
from recipes.datasets.json_records import JsonRecords, read_records
from recipes.datasets.records import Blob, Listed, Record, RecordSource
from recipes.datasets.text.corpus import open_corpus
from recipes.datasets.text.forms import FORMS, Document, Medium, document_of
from recipes.datasets.text.pairs import is_pair, pair_of
from recipes.files.paths import is_litter
from recipes.files.text import DataError
from recipes.spec.data import Conversations, Text
from recipes.spec.faults import RecipeError, refusal, some

LOOKED_AT = 20  # records, to tell what kind of data it is


def _open(data: Text, first_only: bool) -> RecordSource:
    """Open shards, a JSON file, or the one JSON file in a folder that is not a held-out split."""
    path = data.location
    if not os.path.exists(path):
        raise refusal("data", f"--data {path} does not exist", "name a JSON, JSON Lines or text file, or shards")
    names = (entry.name for entry in os.scandir(path)) if path.is_dir() else ()
    found = sorted(path / name for name in names if name.lower().endswith((".json", ".jsonl")) and not is_litter(name))
    if (len(found) != 1 or is_marked(path)) and (
        shards := open_shards(path, first_only, data.data_encoding)
    ) is not None:
        return shards
    if not found and (texts := _text_files(path, data)):
        texts, held_out = training_split(texts, path)
        corpus = open_corpus(texts, data.data_encoding, first_only)
        if held_out:
            leave_out_splits(corpus, held_out, path)
        return corpus
    found, held_out = training_split(found, path)
    if path.is_dir() and len(found) != 1:
        message = f"--data {path} holds {some([each.name for each in found]) or 'no JSON file'}"
        raise refusal("data", message, "name one JSON or JSON Lines file, or shards")
    file = found[0] if found else path
    try:
        records = Listed(islice(read_records(file, data), LOOKED_AT)) if first_only else JsonRecords(file, data)
    except DataError as error:
        fix = files.fix_for(error, "save it as JSON Lines or as a JSON list")
        raise refusal("data", f"cannot read {error.message}", fix) from None
    records.files = [file]
    if held_out:
        leave_out_splits(records, held_out, path)
    return records


def _text_files(path: Path, data: Text) -> list[Path]:
    """The .txt files at or below the path, unless it is one that holds JSON."""
    if path.is_dir():
        return sorted(Path(each) for each in files_below(path) if suffix_of(each) == ".txt")
    if path.suffix.lower() != ".txt":
        return []
    with contextlib.suppress(DataError):
        if isinstance(next(read_records(path, data), None), Record):
            return []
    return [path]


def holds_plain_text(data: Text) -> bool | None:
    """Whether the first good record is plain text. None for data that cannot be read, which the checks then name."""
    if len(data.sources) > 1:
        paths = [source.path for source in data.sources if not token_prefix(Path(source.path))]
        found = [holds_plain_text(replace(data, path=path)) for path in paths]
        return False if False in found else None if None in found else True
    try:
        documents = Documents(data, first_only=True)
    except (DataError, RecipeError):
        return None
    return documents.are_plain()


def holds_pairs(data: Text) -> bool:
    """Whether the first good record has a chosen and a rejected answer."""
    with contextlib.suppress(DataError, RecipeError):
        first = Documents(replace(data, path=data.sources[0].path), first_only=True).first_good()
        return bool(first and first.rejected)
    return False


class Documents:
    def __init__(self, data: Text, takes_clips: bool = False, first_only: bool = False) -> None:
        self.data, self.takes_clips, self.records = data, takes_clips, _open(data, first_only)
        if not self.records:
            raise refusal("data", f"{data.path} has no records", FORMS)

    def __getitem__(self, index: int) -> Document:
        """A document, with the source of each medium as a path or a Blob."""
        record = self.records[index]
        document = self.as_written(record)
        for each in document.media:
            each.source = self._found(each, record.folder)
        return document

    def first_good(self) -> Document | None:
        """None if the first records are all bad."""
        for index in range(min(len(self.records), LOOKED_AT)):
            with contextlib.suppress(Flaw):
                return self.as_written(self.records[index])
        return None

    def are_plain(self) -> bool | None:
        return first.is_plain if (first := self.first_good()) else None

    def as_written(self, record: Record) -> Document:
        fields = Fields(record.fields, record.place, self.data.data_encoding)
        return (pair_of if is_pair(fields) else document_of)(fields, self.takes_clips)

    def _found(self, medium: Medium, beside: Path) -> Path | Blob:
        if isinstance(medium.source, Blob):
            return medium.source
        given = self.data.image_folder if isinstance(self.data, Conversations) else None
        folders = [Path(given)] if given else [beside, beside / f"{medium.kind}s"]
        for folder in folders:
            if os.path.isfile(path := files.relative_file(folder, medium.source)):
                return path
        fix = "give --image-folder, or correct the names"
        raise Flaw(medium.kind, f"cannot be found in {folders[0]}", medium.source, fix)

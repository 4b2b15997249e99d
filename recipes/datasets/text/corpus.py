"""Plain text in .txt files. Empty lines separate the documents; in a file without any, each line is one."""

from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from recipes.datasets.files import Flaw, fix_for
from recipes.datasets.records import Listed, Record, RecordSource, Scanned
from recipes.files.text import DataError, read_lines

LINES_LOOKED_AT, MOST_LINES = 1000, 10_000  # for an empty one; and in one document


class Corpus(Scanned):
    def __init__(self, files: list[Path], encoding: str | None) -> None:
        self.encoding = encoding
        super().__init__(files, encoding)

    def scan(self, shard: Path) -> Iterator[tuple[int, str]]:
        return _documents(shard, self.encoding)

    def read(self, shard: Path, entry: Any) -> Record:
        return _record(shard, *entry)


def open_corpus(files: list[Path], encoding: str | None, first_only: bool) -> RecordSource:
    if first_only:
        return Listed(_record(files[0], *each) for each in islice(_documents(files[0], encoding), 1))
    return Corpus(files, encoding)


def _record(file: Path, number: int, text: str) -> Record:
    return Record(f"{file.name} line {number}", {"text": text}, file.parent)


def _documents(file: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Each document, with the number of its first line."""
    try:
        by_paragraph = (
            "\n\n"
            in "".join(each.strip() + "\n" for each in islice(read_lines(file, encoding), LINES_LOOKED_AT)).strip()
        )
        numbered = enumerate(read_lines(file, encoding), start=1)
        for is_empty, lines in groupby(numbered, key=lambda each: each[1].isspace()):
            while not is_empty and (taken := list(islice(lines, MOST_LINES if by_paragraph else 1))):
                yield taken[0][0], "".join(line for _, line in taken).strip()
    except DataError as error:
        raise Flaw("file", "cannot be read as text", error.message, fix_for(error, "correct or remove it")) from None

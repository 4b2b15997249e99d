"""Records that make several samples: one for each caption of a list, or for each answer that a template rewrites."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from recipes.datasets.files import Flaw
from recipes.datasets.index.file import Writer
from recipes.datasets.index.parallel import chunks, on_all_cores
from recipes.datasets.index.progress import progress_bar
from recipes.datasets.index.store import stored
from recipes.datasets.records import Record, RecordSource

AT_ONCE = 256


class WithParts(RecordSource):
    """All the records, and then each again for its further parts."""

    def __init__(self, records: RecordSource, count_parts: Callable[[Record], int], subject: object) -> None:
        """`subject` is the data, and whatever `count_parts` goes by."""
        self.records, self.count_parts, self.state = records, count_parts, (records.state, subject)
        self.suspects, self.notes, self.files = records.suspects, records.notes, records.files
        self.stamp = records.stamp
        index = stored("parts", subject, records.state, self._write)
        self._originals, self._numbers = index.column("originals"), index.column("numbers")

    @property
    def distinct(self) -> int:
        return self.records.distinct

    def original(self, index: int) -> int:
        more = index - len(self.records)
        return self.records.original(index if more < 0 else self._originals[more])

    def part(self, index: int) -> int:
        return 0 if (more := index - len(self.records)) < 0 else self._numbers[more]

    def all_files(self) -> Iterator[str | Path]:
        return self.records.all_files()

    def __len__(self) -> int:
        return len(self.records) + len(self._originals)

    def __getitem__(self, index: int) -> Record:
        return self.records[self.original(index)]

    def _write(self, writer: Writer) -> dict[str, Any]:
        originals, numbers = writer.column("originals"), writer.column("numbers")
        with progress_bar("counting the samples of each record", len(self.records), "records") as progress:
            for found in on_all_cores(self._further_parts, chunks(range(len(self.records)), AT_ONCE)):
                originals.extend(index for index, _ in found)
                numbers.extend(number for _, number in found)
                progress.update(AT_ONCE)
        return {}

    def _further_parts(self, indices: list[int]) -> list[tuple[int, int]]:
        found = []
        for index in indices:
            with contextlib.suppress(Flaw):  # the check names it
                found += [(index, number) for number in range(1, self.count_parts(self.records[index]))]
        return found

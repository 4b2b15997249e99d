"""Reading every sample before launch, to name all the bad ones at once, or to count and skip them."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

from recipes.datasets.files import Flaw
from recipes.spec.data import Data
from recipes.spec.faults import Fault, Finding, RecipeError, plural, some

if TYPE_CHECKING:
    from recipes.datasets.records import RecordSource

MOST_NAMED = 100  # of each kind of flaw
MOST_THREADS = 8

# What the latest check of each data set noticed. It spares the warning a second pass over the files.
_noticed: dict[Data, list[Finding]] = {}


class Reader:
    """Makes samples of records. Reading a bad one raises its Flaw."""

    records: "RecordSource"

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError

    def examine(self, index: int) -> Iterable[str]:
        """Read and decode a sample, and say what kinds it is of."""
        raise NotImplementedError


@dataclass
class Survey:
    bad: list[int] = field(default_factory=list)
    kinds: Counter[str] = field(default_factory=Counter)  # of the good samples
    places: dict[tuple[str, str, str], list[str]] = field(default_factory=dict)

    def findings(self) -> Iterator[tuple[str, str]]:
        for (noun, problem, fix), places in self.places.items():
            yield f"{plural(len(places), noun)} {problem}: {some(places, MOST_NAMED)}", fix


def survey(reader: Reader, indices: Iterable[int]) -> Survey:
    from concurrent.futures import ThreadPoolExecutor

    def examine(index: int) -> Iterable[str] | Flaw:
        try:
            return reader.examine(index)
        except Flaw as flaw:
            return flaw

    found, rest = Survey(), iter(indices)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as threads:  # decoders release the interpreter
        while chunk := list(islice(rest, 64)):
            for index, outcome in zip(chunk, threads.map(examine, chunk), strict=True):
                if isinstance(outcome, Flaw):
                    noun, problem, place, fix = outcome.args
                    found.bad.append(index)
                    found.places.setdefault((noun, problem, fix), []).append(place)
                else:
                    found.kinds.update(outcome)
    return found


def checked(reader: Reader, data: Data, most: int | None = None) -> Survey:
    """Examine the first `most` samples and those known to be damaged. Bad ones are refused, or noted as skipped."""
    total, notes = len(reader), list[Finding](reader.records.notes)
    count = min(total, 1 if not data.data_check else total if data.skip_bad or most is None else most)
    found = survey(reader, _with_suspects(reader, count))
    _noticed[data] = notes
    if not data.skip_bad or len(found.bad) == total:
        other_way = "; or --skip-bad" if found.kinds else ""
        refuse((message, fix + other_way) for message, fix in found.findings())
    counted = f"{'' if count == total else 'at least '}{len(found.bad):,} of {plural(total, 'sample')}"
    notes += [(f"skipping {counted}; {message}", fix) for message, fix in found.findings()]
    return found


def refuse(findings: Iterable[Finding]) -> None:
    if faults := [Fault.of("data", finding) for finding in findings]:
        raise RecipeError(faults)


def notice(data: Data, finding: Finding) -> None:
    _noticed[data].append(finding)


def noticed(data: Data) -> list[Finding]:
    return _noticed.get(data, [])


def _with_suspects(reader: Reader, count: int) -> Iterator[int]:
    yield from range(count)
    yield from (index for index in reader.records.suspects if index >= count)

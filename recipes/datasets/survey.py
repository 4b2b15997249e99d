"""Reading every sample before launch, to name all the bad ones at once, and all that would be passed over."""

import os
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from recipes.datasets.files import Flaw, Undecodable
from recipes.datasets.held_out import chosen
from recipes.datasets.summary import Summary
from recipes.files.paths import visible_files
from recipes.spec.data import Data
from recipes.spec.faults import Fault, Finding, RecipeError, plural, shown, some

if TYPE_CHECKING:
    from recipes.datasets.records import RecordSource

MOST_NAMED = 100  # of each kind of flaw
MOST_EXAMPLES = 3  # of each kind of note
MOST_THREADS = 8


class Note(NamedTuple):
    """What happens to a sample that its owner may not expect."""

    problem: str
    fix: str


@dataclass
class Facts:
    """What reading one good sample showed."""

    place: str
    kinds: list[str] = field(default_factory=list)
    unused: Sequence[str] = ()  # its fields that nothing read
    files: list[Path] = field(default_factory=list)  # those that it names
    notes: list[Note] = field(default_factory=list)
    size: int = 0  # its length, or the number of its bucket
    image_tokens: int = 0


class Reader:
    """Makes samples of records. Reading a bad one raises its Flaw."""

    records: "RecordSource"
    known_sizes: Sequence[int] | None = None  # the `size` of each sample, if that takes no reading
    decodes = True  # images or clips, whose decoders release the interpreter; other work is slower on threads

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError

    def examine(self, index: int) -> Facts:
        """Read and decode a sample."""
        raise NotImplementedError


@dataclass
class Survey:
    bad: list[int] = field(default_factory=list)
    places: dict[tuple[str, str, str], dict[str, None]] = field(default_factory=dict)  # of each kind of flaw
    has_undecodable: bool = False
    kept: Sequence[int] = ()  # the records that are trained on
    # Of the good samples:
    kinds: Counter[str] = field(default_factory=Counter)
    unused: Counter[str] = field(default_factory=Counter)
    notes: Counter[Note] = field(default_factory=Counter)
    examples: dict[Note, dict[str, None]] = field(default_factory=dict)
    files: set[str] = field(default_factory=set)
    sizes: array = field(default_factory=lambda: array("i"))
    image_tokens: array = field(default_factory=lambda: array("i"))

    def add(self, index: int, outcome: Facts | Flaw) -> None:
        if isinstance(outcome, Flaw):
            noun, problem, place, fix = outcome.args
            self.bad.append(index)
            self.places.setdefault((noun, problem, fix), {})[place] = None
            self.has_undecodable |= isinstance(outcome, Undecodable)
            return
        self.kinds.update(outcome.kinds)
        self.unused.update(set(outcome.unused))
        self.files.update(map(os.path.abspath, outcome.files))
        self.sizes.append(outcome.size)
        self.image_tokens.append(outcome.image_tokens)
        for note in outcome.notes:
            self.notes[note] += 1
            if len(examples := self.examples.setdefault(note, {})) < MOST_EXAMPLES:
                examples[outcome.place] = None

    def findings(self) -> Iterator[tuple[str, str]]:
        for (noun, problem, fix), places in self.places.items():
            yield f"{plural(len(places), noun)} {problem}: {some(list(places), MOST_NAMED)}", fix

    def remarks(self) -> Iterator[tuple[str, str]]:
        if fields := [f"{shown(name)} in {plural(count, 'sample')}" for name, count in sorted(self.unused.items())]:
            message = f"no part of training reads these fields: {some(fields, MOST_NAMED)}"
            yield message, "none, unless one matters; docs/data.md has the names that are read"
        for note, count in self.notes.items():
            yield f"{plural(count, 'sample')} {note.problem}, such as {', '.join(self.examples[note])}", note.fix


def survey(reader: Reader, indices: Iterable[int]) -> Survey:
    from concurrent.futures import ThreadPoolExecutor

    def examine(index: int) -> Facts | Flaw:
        try:
            return reader.examine(index)
        except Flaw as flaw:
            return flaw

    found, rest = Survey(), iter(indices)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as threads:
        each = threads.map if reader.decodes else map
        while chunk := list(islice(rest, 64)):
            for index, outcome in zip(chunk, each(examine, chunk), strict=True):
                found.add(index, outcome)
    return found


def checked(reader: Reader, data: Data, held_out: bool, most: int | None = None) -> tuple[Survey, Summary]:
    """Examine the first `most` samples and those known to be damaged. Bad ones are refused, or noted as skipped."""
    total = len(reader)
    count = min(total, 1 if not data.data_check else total if data.skip_bad or most is None else most)
    found = survey(reader, _with_suspects(reader, count))
    # A run of version 1 read other encodings by a guess, so skipping them now would change its batches.
    may_skip = len(found.bad) < total and not (found.has_undecodable and data.data_version == 1)
    if not (data.skip_bad and may_skip):
        other_way = "; or --skip-bad" if found.kinds and may_skip else ""
        refuse((message, fix + other_way) for message, fix in found.findings())
    good = without(total, found.bad)
    places = chosen(reader.records, good, data, held_out)
    summary, found.kept = Summary(len(places), len(found.bad), is_whole=count == total), picked(good, places)
    if data.val_fraction:
        summary.validation_samples = len(chosen(reader.records, good, data, held_out=True))
    if summary.is_whole:
        found.sizes, found.image_tokens = (
            array("i", picked(each, places)) for each in (found.sizes, found.image_tokens)
        )
    counted = f"{'' if count == total else 'at least '}{len(found.bad):,} of {plural(total, 'sample')}"
    summary.notes += reader.records.notes
    summary.notes += [(f"skipping {counted}; {message}", fix) for message, fix in found.findings()]
    summary.notes += found.remarks()
    if summary.is_whole or not found.files:
        summary.notes += _unread_files(data.location, {*found.files, *map(os.path.abspath, reader.records.files)})
    return found, summary


def without(count: int, bad: Sequence[int]) -> Sequence[int]:
    left_out = set(bad)
    return array("q", (index for index in range(count) if index not in left_out)) if left_out else range(count)


def picked(values: Sequence[int], places: Sequence[int]) -> Sequence[int]:
    """The values at these places, which are in order. It takes no memory if they are all."""
    return values if len(places) == len(values) or not values else array("q", map(values.__getitem__, places))


def refuse(findings: Iterable[Finding]) -> None:
    if faults := [Fault.of("data", finding) for finding in findings]:
        raise RecipeError(faults)


def _unread_files(folder: Path, read: set[str]) -> Iterator[Finding]:
    by_suffix: dict[str, list[str]] = {}
    for path in visible_files(folder):
        if os.path.abspath(path) not in read:
            by_suffix.setdefault(path.suffix.lower(), []).append(os.path.relpath(path, folder))
    for suffix, names in by_suffix.items():
        message = f"no sample uses {plural(len(names), f'{suffix} file'.strip())}: {some(names)}"
        yield message, "none, unless they are data; then convert them, or give each what the samples have"


def _with_suspects(reader: Reader, count: int) -> Iterator[int]:
    yield from range(count)
    yield from (index for index in reader.records.suspects if index >= count)

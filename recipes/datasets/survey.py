"""Reading every sample, once, to name all the bad ones and all that would be passed over, and to find their sizes."""

import contextlib
import os
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from recipes.datasets.files import Flaw
from recipes.datasets.index.file import Index, Writer
from recipes.datasets.index.parallel import chunks, on_all_cores
from recipes.datasets.index.progress import progress_bar
from recipes.datasets.index.scratch import key_of, path_of, scratch
from recipes.datasets.index.stamps import files_below, state_of, suffix_of
from recipes.datasets.index.store import stamp_of, stored
from recipes.datasets.reader import Facts, Note, Reader
from recipes.spec.data import OF_THE_NOISE
from recipes.spec.faults import Finding, first_of, plural, shown, some

if TYPE_CHECKING:
    from sqlite3 import Connection

MOST_NAMED = 100  # of each kind of flaw
MOST_TOLD_APART = 10_000  # beyond these, a place that comes up again is counted again
MOST_EXAMPLES = 3  # of each kind of note
# The options that have no bearing on what reading a sample shows.
BESIDE_THE_POINT: tuple[str, ...] = (
    "val_data",
    "val_fraction",
    "skip_bad",
    "data_check",
    "loader_processes",
    "caption_dropout",
    "pack",
    "pad_to_length",
)
BESIDE_THE_POINT += ("encode_once", "quantize_encoders", "train_text_encoder", *OF_THE_NOISE)

Kind = tuple[str, str, str]  # of a flaw: its noun, its problem and its fix


@dataclass
class Tally:
    """What some samples showed."""

    places: dict[Kind, dict[str, None]] = field(default_factory=dict)
    more_places: Counter[Kind] = field(default_factory=Counter)  # beyond those that are listed
    # Of the good samples:
    kinds: Counter[str] = field(default_factory=Counter)
    unused: Counter[str] = field(default_factory=Counter)
    notes: Counter[Note] = field(default_factory=Counter)
    examples: dict[Note, list[str]] = field(default_factory=dict)

    def add(self, outcome: Facts | Flaw) -> None:
        if isinstance(outcome, Flaw):
            noun, problem, place, fix = outcome.parts
            self._add_places((noun, problem, fix), [place])
            return
        for kind in outcome.kinds:
            self.kinds[kind] += 1
        for name in set(outcome.unused) if outcome.unused else ():
            self.unused[name] += 1
        for note in outcome.notes:
            self._add_note(note, 1, [outcome.place])

    def merge(self, later: "Tally") -> None:
        for kind, places in later.places.items():
            self._add_places(kind, places)
        self.kinds.update(later.kinds)
        self.unused.update(later.unused)
        for note, count in later.notes.items():
            self._add_note(note, count, later.examples[note])

    def findings(self) -> Iterator[tuple[str, str]]:
        for (noun, problem, fix), places in self.places.items():
            count = len(places) + self.more_places[noun, problem, fix]
            yield f"{plural(count, noun)} {problem}: {first_of(places, count, MOST_NAMED)}", fix

    def remarks(self) -> Iterator[tuple[str, str]]:
        if fields := [f"{shown(name)} in {plural(count, 'sample')}" for name, count in sorted(self.unused.items())]:
            message = f"no part of training reads these fields: {some(fields, MOST_NAMED)}"
            yield message, "none, unless one matters; docs/data.md has the names that are read"
        for note, count in self.notes.items():
            yield f"{plural(count, 'sample')} {note.problem}, such as {', '.join(self.examples[note])}", note.fix

    def _add_places(self, kind: Kind, places: Iterable[str]) -> None:
        known = self.places.setdefault(kind, {})
        for place in places:
            if len(known) < MOST_TOLD_APART:
                known[place] = None
            elif place not in known:
                self.more_places[kind] += 1

    def _add_note(self, note: Note, count: int, places: list[str]) -> None:
        self.notes[note] += count
        self.examples[note] = list(dict.fromkeys([*self.examples.get(note, ()), *places]))[:MOST_EXAMPLES]


@dataclass
class Share:
    """What one process found in the samples that it was given."""

    tally: Tally = field(default_factory=Tally)
    bad: array = field(default_factory=lambda: array("q"))
    sizes: array = field(default_factory=lambda: array("i"))
    image_tokens: array = field(default_factory=lambda: array("i"))
    files: list[str] = field(default_factory=list)  # that the good ones name
    watched: list[str] = field(default_factory=list)  # those of them that no stamp covers
    state: int = 0  # of those


class Survey:
    """What the first `count` samples showed, and those that are known to be damaged. It is kept as an index."""

    def __init__(self, reader: Reader, count: int) -> None:
        self.reader, self.count, self.is_whole = reader, count, count == len(reader)
        options = {name: value for name, value in vars(reader.data).items() if name not in BESIDE_THE_POINT}
        subject = options, reader.settings, self.is_whole
        self.index = stored("samples", subject, (reader.records.state, count), self._write, self._is_current)
        facts = self.index.facts
        # The last two have a value for each good sample.
        self.bad, self.sizes, self.image_tokens = map(self.index.column, ("bad", "sizes", "image tokens"))
        self.kinds, self.notes = Counter[str](facts["kinds"]), Counter[str](facts["notes"])  # by a note's problem
        self.findings: list[tuple[str, str]] = list(map(tuple, facts["findings"]))
        self.remarks: list[Finding] = list(map(tuple, facts["remarks"]))

    def _write(self, writer: Writer) -> dict[str, Any]:
        reader, tally, state, names_files = self.reader, Tally(), 0, False
        bad, sizes, image_tokens = writer.column("bad"), writer.column("sizes", "i"), writer.column("image tokens", "i")
        folder = self._folder_state()
        suspects = (index for index in reader.records.suspects if index >= self.count)
        with _files_read() if folder else contextlib.nullcontext() as database:
            for share in self._shares(chain(range(self.count), suspects), self.count):
                tally.merge(share.tally)
                bad.extend(share.bad)
                sizes.extend(share.sizes)
                image_tokens.extend(share.image_tokens)
                state, names_files = state + share.state, names_files or bool(share.files)
                if share.watched:
                    writer.add_blob(b"\0".join(map(os.fsencode, share.watched)))
                if database:
                    _add_files(database, share.files)
            remarks = list(tally.remarks())
            if database and (self.is_whole or not names_files):
                _add_files(database, map(os.path.abspath, reader.records.all_files()))
                remarks += _unread_files(database, reader)
        return {
            "kinds": tally.kinds,
            "notes": {note.problem: count for note, count in tally.notes.items()},
            "findings": list(tally.findings()),
            "remarks": remarks,
            "folder": folder,
            "files": state,
            "counted_with": reader.counts_with,
        }

    def _is_current(self, index: Index) -> bool:
        """Whether the files that its samples name are as they were, and its bad samples still as bad."""
        facts, again, bad = index.facts, Tally(), index.column("bad")
        if self.reader.counts_with not in (None, facts["counted_with"]) or facts["folder"] != self._folder_state():
            return False
        if facts["files"] != state_of(os.fsdecode(path) for blob in index.blobs() for path in blob.split(b"\0")):
            return False
        for share in self._shares(bad, len(bad)):
            if share.sizes:
                return False
            again.merge(share.tally)
        return list(map(list, again.findings())) == facts["findings"]

    def _folder_state(self) -> str | None:
        location = self.reader.data.location
        return (self.reader.records.stamp or stamp_of(location)).digest if location.is_dir() else None

    def _shares(self, indices: Iterable[int], total: int) -> Iterator[Share]:
        parts = chunks(indices, self.reader.at_once)
        with progress_bar(f"checking {self.reader.data.path}", total, "samples") as progress:
            for share in on_all_cores(partial(_examined, self.reader), parts):
                progress.update(len(share.bad) + len(share.sizes))
                yield share


def _examined(reader: Reader, indices: Sequence[int]) -> Share:
    share = Share()
    for index, facts in zip(indices, reader.outcomes(indices), strict=True):
        if isinstance(facts, Flaw):
            share.tally.add(facts)
            share.bad.append(index)
            continue
        share.tally.add(facts)
        share.sizes.append(facts.size)
        share.image_tokens.append(facts.image_tokens)
        if facts.files:
            share.files += map(os.path.abspath, facts.files)
    inside = f"{reader.data.location}/"
    is_stamped = (path.startswith(inside) and "/." not in path[len(inside) - 1 :] for path in share.files)
    share.watched = [path for path, stamped in zip(share.files, is_stamped, strict=True) if not stamped]
    share.state = state_of(share.watched)
    return share


def _files_read() -> contextlib.AbstractContextManager["Connection"]:
    return scratch("read (file BLOB PRIMARY KEY) WITHOUT ROWID", "unread (suffix BLOB, parent BLOB, file BLOB)")


def _add_files(database: "Connection", paths: Iterable[str]) -> None:
    database.executemany("INSERT OR IGNORE INTO read VALUES (?)", ([key_of(path)] for path in paths))


def _unread_files(database: "Connection", reader: Reader) -> Iterator[tuple[str, str]]:
    folder = os.path.abspath(reader.data.location)
    for path in files_below(folder):
        if not database.execute("SELECT 1 FROM read WHERE file = ?", [key_of(path)]).fetchone():
            row = suffix_of(os.path.basename(path)), os.path.dirname(path), path
            database.execute("INSERT INTO unread VALUES (?, ?, ?)", list(map(key_of, row)))
    kinds = database.execute("SELECT suffix, COUNT(*) FROM unread GROUP BY suffix ORDER BY MIN(file)")
    for suffix, count in islice(kinds, MOST_NAMED):
        found = database.execute("SELECT file FROM unread WHERE suffix = ? ORDER BY parent, file LIMIT 10", [suffix])
        names = first_of((os.path.relpath(path_of(file), folder) for (file,) in found), count)
        message = f"no sample uses {plural(count, f'{path_of(suffix)} file'.strip())}: {names}"
        yield message, "none, unless they are data; then convert them, or give each what the samples have"
    if rest := sum(count for _, count in kinds):
        yield f"no sample uses {plural(rest, 'file')} of yet other kinds", "none, unless they are data"

"""What turns records into samples, and what reading one shows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from recipes.datasets.files import Flaw
from recipes.datasets.records import RecordSource
from recipes.spec.data import Data
from recipes.spec.faults import Fault, Finding, RecipeError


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

    records: RecordSource
    data: Data
    settings: object = None  # whatever `examine` goes by, beside the records and the options of `data`
    counts_with: str | None = None  # a tokenizer that adds only notes, which a rank can do without
    known_sizes: Sequence[int] | None = None  # the `size` of each sample, if that takes no reading
    at_once = 32  # samples that one process is given to examine
    skims = False  # whether one sample may stand for those like it, whose sizes are then not known

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError

    def examine(self, index: int) -> Facts:
        """Read and decode a sample."""
        raise NotImplementedError

    def content(self, index: int) -> Iterable[bytes]:
        """What a record has in common with its copies."""
        raise NotImplementedError

    def of_val_data(self) -> "Reader":
        raise NotImplementedError

    def outcome(self, index: int) -> Facts | Flaw:
        try:
            return self.examine(index)
        except Flaw as flaw:
            return flaw

    def outcomes(self, indices: Sequence[int]) -> Iterator[Facts | Flaw]:
        return map(self.outcome, indices)


def refuse(findings: Iterable[Finding]) -> None:
    if faults := [Fault.of("data", finding) for finding in findings]:
        raise RecipeError(faults)

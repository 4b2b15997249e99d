"""The samples that a run takes from a data set. The check and the ranks find them alike, in the same indexes."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from recipes.datasets.held_out import split
from recipes.datasets.index.file import Index, Writer
from recipes.datasets.index.store import Build, stored
from recipes.datasets.order import Buckets
from recipes.datasets.reader import Reader, refuse
from recipes.datasets.summary import Summary
from recipes.datasets.survey import Survey
from recipes.datasets.views import Picked, Without, picked
from recipes.spec.faults import plural


class Selection(Picked):
    """The good samples to train on, or else those to validate on. Without a survey, all count as good."""

    def __init__(self, reader: Reader, survey: Survey | None, held_out: bool) -> None:
        self.reader, self.survey, self.held_out, data = reader, survey, held_out, reader.data
        self.skipped = len(survey.bad) if survey else 0
        good: Sequence[int] = Without(len(reader), survey.bad) if survey and survey.bad else range(len(reader))
        self._subject = data.path, data.val_fraction, data.val_data, held_out
        # A rank that needs no survey must find the same split.
        self._state: object = reader.records.state, len(reader), survey.index.digest if survey and survey.bad else None
        places: Sequence[int] = range(len(good))
        self.copies = 0  # of held-out samples, which are not trained on
        if data.is_validated or (held_out and reader.records.distinct < len(reader)):
            index = split(reader, good, held_out, self._state)
            places, self.copies, self._state = (
                index.column("places"),
                index.facts["copies"],
                (self._state, index.digest),
            )
        super().__init__(reader, picked(good, places))
        measured = survey if survey and survey.is_whole and not reader.skims else None
        self.sizes = picked(measured.sizes, places) if measured else ()
        self.image_tokens = picked(measured.image_tokens, places) if measured else ()
        if reader.known_sizes:
            self.sizes = picked(reader.known_sizes, self.places)

    def derived(self, kind: str, build: Build, settings: object = None, of_sizes: bool = True) -> Index:
        """An index that follows from these samples and `settings`."""
        measured = self.survey.index.digest if self.survey and of_sizes and not self.reader.known_sizes else None
        return stored(kind, (self._subject, self.reader.settings, settings), (self._state, measured), build)

    @cached_property
    def totals(self) -> dict[str, int]:
        """The `sum` and the `most` of the sizes, and the `most_image_tokens` of a sample."""

        def write(writer: Writer) -> dict[str, Any]:
            return {"sum": sum(self.sizes), "most": max(self.sizes), "most_image_tokens": max(self.image_tokens)}

        return self.derived("totals", write).facts

    @cached_property
    def buckets(self) -> Buckets:
        """The sizes as the numbers of buckets, with the samples of each."""

        def write(writer: Writer) -> dict[str, Any]:
            members: dict[int, Any] = {}
            for place, bucket in enumerate(self.sizes):
                if bucket not in members:
                    members[bucket] = writer.column(str(bucket))
                members[bucket].append(place)
            return {"buckets": list(members)}

        index = self.derived("buckets", write)
        return Buckets(self.sizes, {bucket: index.column(str(bucket)) for bucket in index.facts["buckets"]})


def checked(reader: Reader, held_out: bool, most: int | None = None) -> tuple[Survey, Selection, Summary]:
    """Examine the first `most` samples and those known to be damaged. Bad ones are refused, or noted as skipped."""
    total, data = len(reader), reader.data
    count = min(total, 1 if not data.data_check else total if data.skip_bad or most is None else most)
    found = Survey(reader, count)
    may_skip = len(found.bad) < total
    if not (data.skip_bad and may_skip):
        other_way = "; or --skip-bad" if found.kinds and may_skip else ""
        refuse((message, fix + other_way) for message, fix in found.findings)
    kept = Selection(reader, found, held_out)
    summary = Summary(len(kept), len(found.bad), is_whole=found.is_whole)
    if data.val_fraction:
        summary.validation_samples = len(Selection(reader, found, held_out=True))
    counted = f"{'' if found.is_whole else 'at least '}{len(found.bad):,} of {plural(total, 'sample')}"
    summary.notes += reader.records.notes
    summary.notes += [(f"skipping {counted}; {message}", fix) for message, fix in found.findings]
    summary.notes += found.remarks
    if kept.copies:
        summary.notes.append((f"not training on {plural(kept.copies, 'duplicate')} of held-out samples", "none"))
    return found, kept, summary

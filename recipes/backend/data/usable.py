"""A data set without the samples that --skip-bad leaves out, split between training and validation."""

from array import array
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch.distributed as dist

from recipes.datasets.held_out import chosen
from recipes.datasets.survey import Reader, picked, survey, without
from recipes.files.text import DataError
from recipes.spec.data import Data


class Usable(Sequence):
    def __init__(self, reader: Reader, indices: Sequence[int], sizes: Sequence[int], skipped: int) -> None:
        self.reader, self.indices, self.sizes, self.skipped = reader, indices, sizes, skipped

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        return self.reader[self.indices[index]]


def usable(reader: Reader, data: Data, held_out: bool, sized: bool) -> Usable:
    """The samples to train on, or else those to validate on; with the size of each if `sized`.

    All ranks must call this together.
    """
    is_examined = data.skip_bad or (sized and not reader.known_sizes)
    bad, sizes = _examined(reader, data) if is_examined else ([], reader.known_sizes or ())
    good = without(len(reader), bad)
    if not good:
        raise DataError(f"--data {data.path} has no sample that can be trained on")
    places = chosen(reader.records, good, data, held_out)
    return Usable(reader, picked(good, places), picked(sizes, places), len(bad))


def _examined(reader: Reader, data: Data) -> tuple[list[int], Sequence[int]]:
    """The bad samples, and the sizes of the rest. Each rank examines its share."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    found = survey(reader, range(rank * len(reader) // ranks, (rank + 1) * len(reader) // ranks))
    shares = [(found.bad, found.sizes, [f"{message}; fix: {fix}" for message, fix in found.findings()])] * ranks
    if ranks > 1:
        dist.all_gather_object(shares, shares[0])
    bad, sizes, findings = ([*chain(*each)] for each in zip(*shares, strict=True))
    if data.skip_bad:
        print(f"skipping {len(bad):,} of {len(reader):,} samples", *findings, sep="\n")
    elif findings:
        raise DataError(findings[0])
    return bad, array("i", sizes)

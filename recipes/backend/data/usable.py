"""A data set without the samples that --skip-bad leaves out."""

from bisect import bisect
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch.distributed as dist

from recipes.datasets.survey import Reader, survey
from recipes.files.text import DataError
from recipes.spec.data import Data


class Usable(Sequence):
    def __init__(self, reader: Reader, bad: Sequence[int] = (), sizes: Sequence[int] = ()) -> None:
        self.reader, self.skipped, self.sizes = reader, len(bad), sizes
        self._good_before = [index - count for count, index in enumerate(sorted(bad))]

    def __len__(self) -> int:
        return len(self.reader) - self.skipped

    def __getitem__(self, index: Any) -> Any:
        return self.reader[index + bisect(self._good_before, index)]


def usable(reader: Reader, data: Data, sized: bool = False) -> Usable:
    """The reader's samples, without the bad ones if --skip-bad is on, and with the size of each if `sized`.

    All ranks must call this together: each examines its share, so that they agree on what is left.
    """
    if not data.skip_bad and (reader.known_sizes or not sized):
        return Usable(reader, sizes=reader.known_sizes or ())
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    found = survey(reader, range(rank * len(reader) // ranks, (rank + 1) * len(reader) // ranks))
    shares = [(found.bad, found.sizes, [f"{message}; fix: {fix}" for message, fix in found.findings()])] * ranks
    if ranks > 1:
        dist.all_gather_object(shares, shares[0])
    bad, sizes, findings = zip(*shares, strict=True)
    kept, said = (
        Usable(reader, [index for share in bad for index in share], sum(sizes[1:], sizes[0])),
        [*chain(*findings)],
    )
    if data.skip_bad:
        print(f"skipping {kept.skipped:,} of {len(reader):,} samples", *said, sep="\n")
    elif said:
        raise DataError(said[0])
    if not kept:
        raise DataError(f"--data {data.path} has no sample that can be trained on")
    return kept

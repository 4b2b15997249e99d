"""A data set without the samples that --skip-bad leaves out."""

from bisect import bisect
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from recipes.datasets.survey import Reader, survey
from recipes.files.text import DataError
from recipes.spec.data import Data


class Usable(Sequence):
    def __init__(self, reader: Reader, bad: Sequence[int]) -> None:
        self.reader, self.skipped = reader, len(bad)
        self._good_before = [index - count for count, index in enumerate(sorted(bad))]

    def __len__(self) -> int:
        return len(self.reader) - self.skipped

    def __getitem__(self, index: Any) -> Any:
        return self.reader[index + bisect(self._good_before, index)]


def usable(reader: Reader, data: Data) -> Usable:
    """The reader's samples, without the bad ones if --skip-bad is on.

    All ranks must call this together: each examines its share, so that they agree on what is left.
    """
    if not data.skip_bad:
        return Usable(reader, [])
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    found = survey(reader, range(rank, len(reader), ranks))
    shares = [found.bad] * ranks
    if ranks > 1:
        dist.all_gather_object(shares, found.bad)
    kept = Usable(reader, [index for share in shares for index in share])
    print(f"skipping {kept.skipped:,} of {len(reader):,} samples", *(text for text, _ in found.findings()), sep="\n")
    if not kept:
        raise DataError(f"--data {data.path} has no sample that can be trained on")
    return kept

"""The order of a run's samples, worked out for each position, so that it takes no memory and can start anywhere."""

from array import array
from bisect import bisect
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from recipes.spec.seeds import seed_for

ROUNDS = 6


def index_at(position: int, count: int, seed: int) -> int:
    """Which of `count` samples stands at this position. Each epoch is a permutation of its own."""
    epoch, index = divmod(position, count)
    # A Feistel network permutes the numbers of an even number of bits. Repeating it leads back to one below `count`.
    half = max((count.bit_length() + 1) // 2, 3)
    while True:
        left, right = divmod(index, 1 << half)
        for turn in range(ROUNDS):
            left, right = right, left ^ seed_for(seed, "order", epoch, turn, right) % (1 << half)
        if (index := left << half | right) < count:
            return index


class Buckets(Sequence[int]):
    """The bucket of each sample, with the samples of each bucket."""

    def __init__(self, numbers: Sequence[int], members: Mapping[int, Sequence[int]]) -> None:
        self.numbers, self.members = numbers, members

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        return self.numbers[index]


def _members(buckets: Iterable[int]) -> Mapping[int, Sequence[int]]:
    if isinstance(buckets, Buckets):
        return buckets.members
    members: dict[int, array] = {}
    for index, bucket in enumerate(buckets):
        members.setdefault(bucket, array("q")).append(index)
    return members


class BucketOrder:
    """An order in which all samples of a step are of one bucket, and every sample is trained on equally often.

    Each bucket is an endless shuffled stream, cut into steps. An epoch has the steps that start within its pass over
    each stream, shuffled. So no sample is dropped or repeated to fill a step.
    """

    def __init__(self, buckets: Iterable[int], batch: int, seed: int) -> None:
        members = _members(buckets)
        self.members, self.batch, self.seed = [members[bucket] for bucket in sorted(members)], batch, seed

    def __call__(self, position: int) -> int:
        step, place = divmod(position, self.batch)
        epochs = range((position + self.batch) // sum(map(len, self.members)) + 2)
        epoch = bisect(epochs, step, key=lambda each: sum(self._steps_before(each))) - 1
        before, after = self._steps_before(epoch), self._steps_before(epoch + 1)
        starts = [0, *accumulate(end - start for start, end in zip(before, after, strict=True))]
        drawn = index_at(step - sum(before), starts[-1], seed_for(self.seed, "steps", epoch))
        bucket = bisect(starts, drawn) - 1
        members, own_step = self.members[bucket], before[bucket] + drawn - starts[bucket]
        return members[index_at(own_step * self.batch + place, len(members), seed_for(self.seed, "bucket", bucket))]

    def _steps_before(self, epoch: int) -> list[int]:
        return [-(-epoch * len(members) // self.batch) for members in self.members]

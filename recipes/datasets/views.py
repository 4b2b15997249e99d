"""Sequences of numbers that are worked out from others, and so take no memory."""

from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, repeat
from typing import Any


class Without(Sequence[int]):
    """The numbers below `count`, but for those in the sorted `left_out`."""

    def __init__(self, count: int, left_out: Sequence[int]) -> None:
        self.end, self.left_out = count, left_out

    def __len__(self) -> int:
        return self.end - len(self.left_out)

    def __getitem__(self, place: Any) -> Any:
        place, left_out = range(len(self))[place], self.left_out
        return place + bisect(range(len(left_out)), place, key=lambda number: left_out[number] - number)

    def __iter__(self) -> Iterator[int]:
        start = 0
        for end in chain(self.left_out, [self.end]):
            yield from range(start, end)
            start = end + 1


class Picked(Sequence):
    def __init__(self, values: Any, places: Sequence[int]) -> None:
        self.values, self.places = values, places

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, place: Any) -> Any:
        return self.values[self.places[place]]

    def __iter__(self) -> Iterator[Any]:
        return map(self.values.__getitem__, self.places)


def picked(values: Sequence[int], places: Sequence[int]) -> Sequence[int]:
    """The values at these places, which are in order."""
    return values if len(places) == len(values) or not values else Picked(values, places)


class Runs(Sequence[int]):
    """As many zeros as the first count says, then as many ones as the second, and so on."""

    def __init__(self, counts: Iterable[int]) -> None:
        self.counts = list(counts)
        self.starts = [0, *accumulate(self.counts)]

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, place: Any) -> Any:
        return bisect(self.starts, range(len(self))[place]) - 1

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(repeat(number, count) for number, count in enumerate(self.counts))


class Joined(Sequence[Any]):
    """Sequences, one after another."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts, self.runs = parts, Runs(map(len, parts))

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, place: Any) -> Any:
        part = self.runs[place := range(len(self))[place]]
        return self.parts[part][place - self.runs.starts[part]]

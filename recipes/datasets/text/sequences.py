"""From the lengths of samples to the sequences of a batch: packed, or padded to the longest."""

from array import array
from bisect import bisect_left, insort
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from recipes.datasets.index.file import Writer
from recipes.datasets.selection import Selection
from recipes.models.transformer import LanguagePlan


class Packs(Sequence[list[int]]):
    """The samples of each sequence."""

    def __init__(self, members: Sequence[int], starts: Sequence[int]) -> None:
        self.members, self.starts = members, starts

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, number: Any) -> Any:
        return [self.members[place] for place in range(self.starts[number], self.starts[number + 1])]


def packs(lengths: Sequence[int], room: int) -> Packs:
    """The longest sample goes first, each to the fullest sequence that has room for it."""
    by_length: dict[int, array] = {}
    for index, length in enumerate(lengths):
        by_length.setdefault(length, array("I")).append(index)
    numbers, counts = array("I"), array("I")  # the sequence of each sample as they come, and the samples of each
    by_room: dict[int, array] = {}
    rooms: list[int] = []  # the keys of by_room, sorted
    for length in sorted(by_length, reverse=True):
        for _ in by_length[length]:
            if (found := bisect_left(rooms, length)) == len(rooms):
                left, number = room, len(counts)
                counts.append(0)
            else:
                left = rooms[found]
                number = by_room[left].pop()
                if not by_room[left]:
                    del by_room[left], rooms[found]
            numbers.append(number)
            counts[number] += 1
            if (left := left - length) not in by_room:
                insort(rooms, left)
                by_room[left] = array("I")
            by_room[left].append(number)
    starts = array("I", accumulate(counts, initial=0))
    members, filled = array("I", [0]) * len(numbers), starts[:]
    in_turn = (index for length in sorted(by_length, reverse=True) for index in by_length[length])
    for index, number in zip(in_turn, numbers, strict=True):
        members[filled[number]] = index
        filled[number] += 1
    return Packs(members, starts)


def stored_packs(samples: Selection, room: int) -> tuple[Packs, int]:
    """The packs from their index, and the most tokens of images that one has."""

    def write(writer: Writer) -> dict[str, Any]:
        found, tokens = packs(samples.sizes, room), samples.image_tokens
        writer.column("members", "I").extend(found.members)
        writer.column("starts", "I").extend(found.starts)
        return {"fullest": max(sum(tokens[each] for each in pack) for pack in found) if any(tokens) else 0}

    index = samples.derived("packs", write, room)
    return Packs(index.column("members"), index.column("starts")), index.facts["fullest"]


def pads_by_step(plan: LanguagePlan) -> bool:
    """Whether all micro batches of a step are padded to the longest of them.

    Pipeline stages would otherwise wait for the device to tell each other their shapes. And a router's balance loss
    counts the padding, which must then not depend on the layout.
    """
    return plan.data.varies_in_size and bool(plan.parallelism.pp > 1 or plan.architecture.expert_dimensions())


def needs_lengths(plan: LanguagePlan) -> bool:
    """Whether the ranks must know the length of each sample before they read it."""
    return bool(plan.data.pack or pads_by_step(plan))

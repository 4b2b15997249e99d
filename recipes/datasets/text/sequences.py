"""From the lengths of samples to the sequences of a batch: packed, or padded to the longest."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from math import lcm, prod

from recipes.models.transformer import LanguagePlan, length_factors

ROUND_LENGTH = 16  # matrix products are fastest with multiples of it


def packs(lengths: Sequence[int], room: int) -> list[list[int]]:
    """The samples of each sequence. The longest goes first, each to the fullest sequence that has room for it."""
    packed: list[list[int]] = []
    by_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # the keys of by_room, sorted
    for index in sorted(range(len(lengths)), key=lambda each: -lengths[each]):
        if (found := bisect_left(rooms, lengths[index])) == len(rooms):
            left, number = room, len(packed)
            packed.append([])
        else:
            left = rooms[found]
            number = by_room[left].pop()
            if not by_room[left]:
                del by_room[left], rooms[found]
        packed[number].append(index)
        left -= lengths[index]
        if left not in by_room:
            insort(rooms, left)
        by_room.setdefault(left, []).append(number)
    return packed


def padded_length(plan: LanguagePlan, longest: int) -> int:
    """The length of a micro batch whose longest sequence has this many tokens."""
    step = lcm(ROUND_LENGTH, prod(length_factors(plan).values()))
    rounded = -(-longest // step) * step if plan.data.varies_in_size else plan.data.seq_length
    return max(min(rounded, plan.data.seq_length), longest)


def pads_by_step(plan: LanguagePlan) -> bool:
    """Whether all micro batches of a step are padded to the longest of them.

    Pipeline stages would otherwise wait for the device to tell each other their shapes. And a router's balance loss
    counts the padding, which must then not depend on the layout.
    """
    return plan.data.varies_in_size and bool(plan.parallelism.pp > 1 or plan.architecture.expert_dimensions())

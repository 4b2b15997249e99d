"""Aspect-ratio buckets: a few shapes of about one area, so that little of any image is cropped."""

from collections.abc import Sequence
from functools import cache
from math import exp, isqrt, log

Size = tuple[int, ...]  # height and width; and then the frames, where those are fewer than --frames
RATIOS = (1, 5 / 4, 4 / 3, 3 / 2, 16 / 9, 2, 3)  # each is taken upright too
MOST_STEP = 64


@cache
def buckets(size: Size, multiple: int) -> tuple[Size, ...]:
    """`size`, and then the shape nearest to each ratio. None has more pixels, so the estimate holds for all."""
    area, step = size[0] * size[1], multiple
    while 2 * step <= min(MOST_STEP, isqrt(area) // 12):  # coarse sides leave patches that ranks can share
        step *= 2
    shapes = [(height, area // height // step * step) for height in range(step, area // step + 1, step)]

    def best(ratio: float) -> Size:
        return min(shapes, key=lambda shape: abs(log(shape[1] / shape[0] / ratio)) + log(area / shape[0] / shape[1]))

    wide = [best(ratio) for ratio in RATIOS] if shapes else []
    return tuple(
        dict.fromkeys([size, *(each for height, width in wide for each in ((height, width), (width, height)))])
    )


def shorter_lengths(frames: int) -> list[int]:
    """The lengths below `frames` that clips are cut to, longest first. They are few, so that each fills its steps."""
    return [count for count in reversed([1, 5, 9, *range(17, frames, 16)]) if count < frames]


def lost_share(size: Size, shape: Size) -> float:
    """The share of an image's area that is cropped away when it is scaled to cover `shape`."""
    return 1 - exp(-abs(log(size[1] * shape[0] / (size[0] * shape[1]))))


def nearest(shapes: Sequence[Size], size: Size) -> int:
    return min(range(len(shapes)), key=lambda number: lost_share(size, shapes[number]))

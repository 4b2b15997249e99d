"""Opening video clips, and taking their frames by time."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from recipes.files.text import DataError

if TYPE_CHECKING:
    from PIL.Image import Image

    from recipes.datasets.records import Blob

USUAL_RATE = 25  # what FFmpeg assumes for a stream that states none


class Clip(NamedTuple):
    height: int
    width: int
    frames: int  # as many as could be taken, up to the number that was asked for
    repeats_frames: bool  # whether it is slower than the rate that was asked for


def can_read_clips() -> bool:
    return find_spec("av") is not None


def examine_clip(path: "Path | Blob", most: int, rate: float | None) -> Clip | None:
    """Decode the first frames at this rate. None if the clip cannot be read."""
    count, repeats, last = 0, False, None
    try:
        for frame in _frames(path, most, rate):
            count, repeats, last = count + 1, repeats or frame is last, frame
    except DataError:
        return None
    if last is None:
        return None
    height, width = (last.width, last.height) if last.rotation % 180 else (last.height, last.width)
    return Clip(height, width, count, repeats)


def seconds_of(path: "Path | Blob") -> float:
    """The length of the picture, by the times of its packets. A container's own may be missing, or be the sound's."""
    with _opened(path) as clip:
        stream = clip.streams.video[0]
        packets = [(packet.pts, packet.duration or 0) for packet in clip.demux(stream) if packet.size]
        if not packets or any(start is None for start, _ in packets):
            return len(packets) / float(stream.guessed_rate or USUAL_RATE)
        return float((max(map(sum, packets)) - min(packets)[0]) * stream.time_base)


def first_frames(path: "Path | Blob", count: int, rate: float | None = None) -> list["Image"]:
    """Up to `count` upright frames, at `rate` frames a second, or else as they are stored."""
    return [frame.to_image().rotate(frame.rotation, expand=True) for frame in _frames(path, count, rate)]


@contextmanager
def _opened(path: "Path | Blob") -> Iterator[Any]:
    import av

    if isinstance(path, BytesIO):
        path.seek(0)
    try:
        with av.open(path if isinstance(path, BytesIO) else str(path), "r") as clip:
            yield clip
    except (av.FFmpegError, IndexError, ValueError) as error:
        raise DataError(f"cannot decode {path}: {error}") from None


def _frames(path: "Path | Blob", count: int, rate: float | None) -> Iterator[Any]:
    with _opened(path) as clip, closing(clip.decode(video=0)) as stored:
        usual_gap = 1 / float(clip.streams.video[0].guessed_rate or USUAL_RATE)
        yield from islice(_resampled(stored, rate, usual_gap) if rate else stored, count)


def _resampled(frames: Iterator[Any], rate: float, usual_gap: float) -> Iterator[Any]:
    """The frame that is nearest to each multiple of 1 / rate seconds, counted from the first."""
    if (held := next(frames, None)) is None:
        return
    start, held_at, gap, taken = held.time or 0.0, 0.0, usual_gap, 0
    for frame in frames:
        time = held_at + usual_gap if frame.time is None else frame.time - start
        while taken / rate <= (held_at + time) / 2 + 1e-6:
            taken += 1
            yield held
        held, held_at, gap = frame, time, time - held_at
    while taken / rate < held_at + gap - 2e-3:  # containers round times to a millisecond
        taken += 1
        yield held

"""Opening video clips, and taking their frames by time."""

import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from functools import cache
from importlib.util import find_spec
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from recipes.files.text import DataError

if TYPE_CHECKING:
    from PIL.Image import Image

    from recipes.datasets.records import Blob

HDR_TRANSFERS, WIDE_PRIMARIES = (16, 18), (9, 11, 12)  # FFmpeg's numbers for PQ and HLG; BT.2020 and the two P3s
USUAL_RATE = 25  # what FFmpeg assumes for a stream that states none


class Clip(NamedTuple):
    height: int
    width: int
    frames: int  # as many as could be taken, up to the number that was asked for
    repeats_frames: bool  # whether it is slower than the rate that was asked for
    is_hdr: bool


def can_read_clips() -> bool:
    return find_spec("av") is not None


def examine_clip(path: "Path | Blob", most: int, rate: float) -> Clip | None:
    """Decode the first frames at this rate. None if the clip cannot be read."""
    count, repeats, last = 0, False, None
    try:
        for frame in _frames(path, most, rate):
            count, repeats, last = count + 1, repeats or frame is last, frame
    except DataError:
        return None
    if last is None:
        return None
    width = round(last.width * _pixel_shape(path))
    height, width = (width, last.height) if last.rotation % 180 else (last.height, width)
    return Clip(height, width, count, repeats, last.color_trc in HDR_TRANSFERS)


def seconds_of(path: "Path | Blob") -> float:
    """The length of the picture, by the times of its packets. A container's own may be missing, or be the sound's."""
    with _opened(path) as clip:
        stream = clip.streams.video[0]
        packets = [(packet.pts, packet.duration or 0) for packet in clip.demux(stream) if packet.size]
        if not packets or any(start is None for start, _ in packets):
            return len(packets) / float(stream.guessed_rate or USUAL_RATE)
        return float((max(map(sum, packets)) - min(packets)[0]) * stream.time_base)


def first_frames(path: "Path | Blob", count: int, rate: float) -> list["Image"]:
    """Up to `count` frames as a player shows them, at `rate` frames a second."""
    shape = _pixel_shape(path)
    return [
        _in_srgb(frame).resize((round(frame.width * shape), frame.height)).rotate(frame.rotation, expand=True)
        for frame in _frames(path, count, rate)
    ]


def _pixel_shape(path: "Path | Blob") -> float:
    """A pixel's width over its height."""
    with _opened(path) as clip:
        return float(clip.streams.video[0].sample_aspect_ratio or 1)


def _in_srgb(frame: Any) -> "Image":
    if frame.color_trc not in HDR_TRANSFERS and frame.color_primaries not in WIDE_PRIMARIES:
        return frame.to_image()
    kind = (
        frame.color_trc,
        frame.color_primaries,
        frame.colorspace,
        frame.color_range,
        os.getpid(),
        threading.get_ident(),
    )
    converter = _converter(frame.width, frame.height, frame.format.name, kind)
    converter.push(frame)
    return converter.pull().to_image()


@cache
def _converter(width: int, height: int, format: str, kind: object) -> Any:
    """FFmpeg takes a second to make its table of colours, so each thread keeps one for each `kind` of frame."""
    import av

    graph = av.filter.Graph()
    source = graph.add_buffer(width=width, height=height, format=format, time_base=Fraction(1, USUAL_RATE))
    steps = graph.add("scale", "out_transfer=iec61966-2-1:out_primaries=bt709"), graph.add("format", "rgb24")
    graph.link_nodes(source, *steps, graph.add("buffersink")).configure()
    return graph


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


def _frames(path: "Path | Blob", count: int, rate: float) -> Iterator[Any]:
    with _opened(path) as clip, closing(clip.decode(video=0)) as stored:
        usual_gap = 1 / float(clip.streams.video[0].guessed_rate or USUAL_RATE)
        yield from islice(_resampled(stored, rate, usual_gap), count)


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

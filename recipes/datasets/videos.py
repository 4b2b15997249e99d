"""Opening video clips."""

from collections.abc import Iterator
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recipes.files.text import DataError

if TYPE_CHECKING:
    from PIL.Image import Image

    from recipes.datasets.records import Blob


def frame_count(path: "Path | Blob", most: int) -> int | None:
    """How many of the first frames decode; 0 if the clip cannot be read; None if PyAV is not installed."""
    if find_spec("av") is None:
        return None
    try:
        return sum(1 for _ in _frames(path, most))
    except DataError:
        return 0


def first_frames(path: "Path | Blob", count: int) -> list["Image"]:
    frames = [frame.to_image().rotate(frame.rotation, expand=True) for frame in _frames(path, count)]
    if len(frames) < count:
        raise DataError(f"{path} has {len(frames)} frames, fewer than --frames {count}")
    return frames


def _frames(path: "Path | Blob", count: int) -> Iterator[Any]:
    import av

    try:
        with av.open(str(path) if isinstance(path, Path) else path, "r") as clip:
            yield from islice(clip.decode(video=0), count)
    except (av.FFmpegError, IndexError, ValueError) as error:
        raise DataError(f"cannot decode {path}: {error}") from None

"""Opening images of any mode and orientation."""

from pathlib import Path
from typing import TYPE_CHECKING

from recipes.files.text import DataError

if TYPE_CHECKING:
    from PIL.Image import Image

    from recipes.datasets.records import Blob


def is_readable(path: "Path | Blob") -> bool:
    """Whether all of its pixels decode."""
    from PIL import Image

    try:
        with Image.open(path) as image:
            image.draft(None, (1, 1))  # a JPEG then skips most of the arithmetic, and still reads every byte
            image.load()
    except Exception:  # Pillow's decoders raise many unrelated types
        return False
    return True


def open_rgb(path: "Path | Blob") -> "Image":
    """The image upright, in 8-bit RGB, with anything transparent on white."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
                image = image.convert("I").point(lambda value: value * (1 / 257)).convert("L")
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")
    except Exception as error:
        raise DataError(f"cannot decode {path}: {error}") from None

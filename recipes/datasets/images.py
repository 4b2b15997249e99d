"""Opening images of any format, mode and orientation."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from recipes.datasets.files import Flaw
from recipes.files.text import DataError

if TYPE_CHECKING:
    from PIL.Image import Image

    from recipes.datasets.records import Blob

MOST_PIXELS = 2**28
PILLOWS_MOST_PIXELS = 178_956_970  # by default. A JPEG with more is decoded at half its size.
NEED_OTHER_PROGRAMS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}  # Pillow only recognises these
ORIENTATION, ON_ITS_SIDE = 0x0112, (5, 6, 7, 8)  # EXIF's tag, and its values that swap the sides


@cache
def readable_suffixes() -> frozenset[str]:
    from PIL import Image

    formats = Image.registered_extensions().items()
    return frozenset(suffix for suffix, name in formats if name in Image.OPEN and name not in NEED_OTHER_PROGRAMS)


@cache
def _raise_the_limit() -> None:
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2  # Pillow warns above this, and refuses above twice as many
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@contextmanager
def _opened(path: "Path | Blob") -> Iterator["Image"]:
    from PIL import Image

    _raise_the_limit()
    try:
        with Image.open(path) as image:
            yield image
    except Image.DecompressionBombError:
        raise Flaw("image", f"above the limit of {MOST_PIXELS:,} pixels", path, "scale each down") from None
    except Exception as error:  # Pillow's decoders raise many unrelated types
        raise DataError(f"cannot decode {path}: {error}") from None


def upright_size(path: "Path | Blob", decode: bool = True) -> tuple[int, int] | None:
    """Its height and width; None if it cannot be read. With `decode`, all of its pixels must be."""
    try:
        with _opened(path) as image:
            width, height = image.size
            if image.format != "TIFF" and image.getexif().get(ORIENTATION) in ON_ITS_SIDE:  # Pillow turns a TIFF itself
                width, height = height, width
            if decode:
                image.draft(None, (1, 1))  # a JPEG then skips most of the arithmetic, and still reads every byte
                image.load()
            return height, width
    except Flaw:
        raise
    except DataError:
        return None


def is_readable(path: Path) -> bool:
    try:
        return upright_size(path) is not None
    except Flaw:
        return False


def open_rgb(path: "Path | Blob") -> "Image":
    """The image as a viewer shows it: upright, in 8-bit sRGB, with anything transparent on white."""
    from PIL import Image, ImageOps

    with _opened(path) as stored:
        if stored.width * stored.height > PILLOWS_MOST_PIXELS:
            stored.draft(None, (stored.width // 2, stored.height // 2))
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):  # `convert` would clip these
            image = _in_8_bits(image, is_tiff=stored.format == "TIFF")
        if profile := stored.info.get("icc_profile"):
            image = _in_srgb(image, profile)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def _in_8_bits(grey: "Image", is_tiff: bool) -> "Image":
    """Floats and 32-bit numbers state no range. They get the smallest usual one that holds them."""
    from PIL import Image

    least, most = grey.convert("F").getextrema()
    if grey.mode == "I" and is_tiff and (least < 0 or most > 65535):  # Pillow reads the upper half as negative
        return Image.frombytes("L", grey.size, grey.tobytes()[3::4])
    has_no_range = grey.mode == "F" or (grey.mode == "I" and is_tiff)
    white = (1 if most < 2 else 255 if most < 256 else 65535) if has_no_range else 65535
    return grey.convert("F").point(lambda value: value * (255 / white) + 0.5).convert("L")


def _in_srgb(image: "Image", profile: bytes) -> "Image":
    """A profile that is damaged, or is not for this kind of image, is passed over, as viewers do."""
    from PIL import ImageCms

    with contextlib.suppress(ImageCms.PyCMSError, OSError):
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" not in (own.profile.profile_description or "").lower():
            plain = image if image.mode in ("L", "CMYK") else image.convert("RGB")
            converted = ImageCms.profileToProfile(plain, own, ImageCms.createProfile("sRGB"), outputMode="RGB")
            assert converted
            if image.has_transparency_data:
                converted.putalpha(image.convert("RGBA").getchannel("A"))
            return converted
    return image


def cropped(image: "Image", size: tuple[int, int]) -> "Image":
    """The image scaled to cover this height and width, and cropped about its centre."""
    from PIL import ImageOps

    return ImageOps.fit(image, size[::-1])

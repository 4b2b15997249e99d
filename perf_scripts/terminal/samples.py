"""--show-samples: text with its trained spans marked, and images on a contact sheet."""

import io
import re
from itertools import islice
from pathlib import Path

from perf_scripts.planning.parser import SHOW_SAMPLES
from recipes.datasets.index.stamps import SHEET_MARK
from recipes.datasets.summary import Shown, ShownImage, summary_of
from recipes.files.atomic import write_bytes
from recipes.files.text import DataError
from recipes.spec.faults import refusal
from recipes.spec.plan import Plan

OPEN, CLOSE = "[[", "]]"
CELL, LABEL, COLUMNS = 264, 18, 6  # in pixels, but for the last


def first_samples(plan: Plan, count: object) -> list[Shown]:
    try:
        found = list(islice(summary_of(plan.data).previews(), SHOW_SAMPLES.accept(count)))
    except DataError as error:  # under --no-data-check
        raise refusal("data", str(error), "correct or remove it") from None
    if not found:
        message = "--show-samples has nothing to show: text needs a tokenizer.json"
        raise refusal("usage", message, "drop --show-samples")
    return found


def as_text(samples: list[Shown]) -> str:
    lines = [
        "samples" if isinstance(samples[0], ShownImage) else f"samples; the loss covers what is within {OPEN} {CLOSE}"
    ]
    for number, sample in enumerate(samples, start=1):
        if isinstance(sample, ShownImage):
            text = f"{sample.file}, {sample.height} x {sample.width}\n{sample.caption or '(encoded already)'}"
        else:
            text = "".join(f"{OPEN}{piece}{CLOSE}" if is_trained else piece for piece, is_trained in sample.runs)
        first, *rest = _harmless(text).split("\n")
        lines += [f"{number:>5}  {first}", *(f"       {line}" for line in rest)]
    return "\n".join(lines)


def write_contact_sheet(samples: list[Shown], path: Path) -> Path | None:
    """Each image as it is cropped, or a clip's first frame, above its number. None if there are no images."""
    pictures = {
        n: each.thumbnail for n, each in enumerate(samples, start=1) if isinstance(each, ShownImage) and each.thumbnail
    }
    if not pictures:
        return None
    from PIL import Image, ImageDraw, PngImagePlugin

    sheet = Image.new(
        "RGB", (CELL * min(len(pictures), COLUMNS), (CELL + LABEL) * -(-len(pictures) // COLUMNS)), "white"
    )
    for place, (number, picture) in enumerate(pictures.items()):
        left, top = place % COLUMNS * CELL, place // COLUMNS * (CELL + LABEL)
        sheet.paste(picture, (left + (CELL - picture.width) // 2, top + (CELL - picture.height) // 2))
        ImageDraw.Draw(sheet).text((left + CELL // 2, top + CELL), str(number), "black")
    (header := PngImagePlugin.PngInfo()).add_text("Title", SHEET_MARK)  # so that it is never taken for a sample
    sheet.save(encoded := io.BytesIO(), "png", pnginfo=header)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, encoded.getvalue(), private=True)
    except OSError as error:
        raise refusal("disk", f"cannot write {path}: {error.strerror}", "give another --log-dir") from None
    return path


def _harmless(text: str) -> str:
    """The text with the characters that would steer a terminal written out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)

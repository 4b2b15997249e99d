"""The caption of an image or a clip: from its record, its file or its folder's name, with the trigger put in."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from recipes.datasets.fields import Fields, is_text
from recipes.datasets.files import CAPTION_KEYS, Flaw, Undecodable
from recipes.datasets.reader import Facts, Note
from recipes.files.text import DataError, EncodingError, read_text

MOST_BYTES = 2**20
CLASS_NAME, REGULARISATION = "Class name", "Regularisation"  # in capitals, which no field of a user's has
TRIGGER_MARK = re.compile(r"\[trigger\]", re.IGNORECASE)
NAMED_BY_FOLDER = Note("with no caption file, and captioned with the folder's name", "none, or add the files")
ONLY_THE_TRIGGER = Note("with no caption, and captioned with --trigger alone", "none, or add the captions")
UNFILLED = Note("with [trigger] in the caption, which is trained on as it stands", "--trigger WORDS")
SEVERAL_LINES = Note("with several lines of caption, which are trained on as one text", "none, or keep one line")


def caption_of(fields: Fields, trigger: str | None, facts: Facts, number: int | None) -> str:
    """The caption, or that `number` of a list; or an empty text. What is worth knowing of it is added to `facts`."""
    caption = _written(fields, facts, number).strip()
    if fields.take(REGULARISATION):
        trigger, caption = None, TRIGGER_MARK.sub("", caption).strip(" ,")
    if len(caption) > MOST_BYTES:
        raise Flaw("caption", f"above the limit of {MOST_BYTES:,} characters", fields.place, "shorten each")
    if "\n" in caption:
        facts.notes.append(SEVERAL_LINES)
    if not trigger:
        facts.notes += [UNFILLED] if TRIGGER_MARK.search(caption) else []
        return caption
    if not caption:
        facts.notes.append(ONLY_THE_TRIGGER)
        return trigger
    caption = TRIGGER_MARK.sub(lambda _: trigger, caption)
    return caption if re.search(rf"(?<!\w){re.escape(trigger)}(?!\w)", caption) else f"{trigger}, {caption}"


def listed_captions(fields: Mapping[str, Any]) -> list[Any] | None:
    """The captions of a record that has a list of them."""
    found = next((fields[name] for name in CAPTION_KEYS if fields.get(name)), None)
    return [each for each in found if is_text(each) and str(each).strip()] if isinstance(found, list) else None


def _written(fields: Fields, facts: Facts, number: int | None) -> str:
    if isinstance(fields.left.get("caption_file"), Path):
        facts.files.append(file := fields.take("caption_file"))
        try:
            return read_text(file, MOST_BYTES, fields.encoding)
        except EncodingError as error:
            raise Undecodable(error) from None
        except DataError as error:
            raise Flaw("caption", "cannot be read", error, "replace each") from None
    if name := fields.text(CLASS_NAME):
        facts.notes.append(NAMED_BY_FOLDER)
        return name
    if listed := listed_captions(fields.left):
        if number is None and len(listed) > 1:
            raise Flaw("record", "with several captions", fields.place, "make the first record's caption a list too")
        fields.left[next(name for name in CAPTION_KEYS if name in fields.left)] = listed[number or 0]
    return fields.text(*CAPTION_KEYS) or ""

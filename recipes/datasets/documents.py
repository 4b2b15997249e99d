"""Records as documents: plain text, prompts with answers, or conversations about an image."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from recipes.datasets import files
from recipes.datasets.files import Flaw
from recipes.datasets.formats import is_marked, open_shards
from recipes.datasets.images import is_readable
from recipes.datasets.records import Blob, Listed, Record, RecordSource, media_of
from recipes.datasets.survey import Reader
from recipes.files.paths import is_litter
from recipes.files.text import DataError
from recipes.spec.data import Conversations, Text
from recipes.spec.faults import RecipeError, refusal, some

IMAGE_MARK = "<image>"
PLAIN, ANSWER = "text", "assistant"
ROLES = {"human": "user", "user": "user", "gpt": ANSWER, "assistant": ANSWER, "system": "system"}
ILLUSTRATED = "illustrated"
PROMPT_KEYS = ("instruction", "input", "prompt", "question")
ANSWER_KEYS = ("output", "completion", "answer", "response")
FORMS = 'give each record "text"; "input" and "output"; or "conversations" or "messages" that include an answer'


@dataclass(frozen=True)
class Document:
    turns: tuple[tuple[str, str], ...]  # role and text
    image: Path | Blob | None = None

    @property
    def is_plain(self) -> bool:
        return self.turns[0][0] == PLAIN


def _open(path: Path, first_only: bool = False) -> RecordSource:
    """Open the records at `path`: shards, a JSON file, or the one JSON file in a folder."""
    if not os.path.exists(path):
        raise refusal("data", f"--data {path} does not exist", "name a JSON or JSON Lines file, or shards")
    names = sorted(os.listdir(path)) if path.is_dir() else []
    found = [name for name in names if name.lower().endswith((".json", ".jsonl")) and not is_litter(name)]
    if (len(found) != 1 or is_marked(path)) and (shards := open_shards(path, first_only)) is not None:
        return shards
    if path.is_dir() and len(found) != 1:
        message = f"--data {path} holds {some(found) or 'no JSON file'}"
        raise refusal("data", message, "name one JSON or JSON Lines file, or shards")
    file = path / found[0] if found else path
    try:
        rows = islice(files.read_records(file), 1 if first_only else None)
        return Listed(Record(place, fields, file.parent) for place, fields in rows)
    except DataError as error:
        raise refusal("data", f"cannot read {error}", "save it as JSON Lines or as a JSON list, in UTF-8") from None


def holds_plain_text(path: Path) -> bool:
    """Whether the first record is plain text. False for data that cannot be read, which the checks then name."""
    try:
        records = _open(path, first_only=True)
        return bool(records) and any(role == PLAIN for role, _ in _turns(records[0].fields))
    except (DataError, RecipeError):
        return False


class Documents(Reader):
    def __init__(self, path: Path, image_folder: str | None = None) -> None:
        self.records, self.image_folder = _open(path), image_folder
        if not self.records:
            raise refusal("data", f"{path} has no records", FORMS)

    @classmethod
    def of(cls, data: Text) -> "Documents":
        return cls(data.location, data.image_folder if isinstance(data, Conversations) else None)

    def __getitem__(self, index: int) -> Document:
        record = self.records[index]
        if not (turns := _turns(record.fields)):
            raise Flaw("record", "cannot be trained on", record.place, FORMS)
        return Document(turns, self._image(record, turns))

    def examine(self, index: int) -> list[str]:
        document = self[index]
        if document.image and not is_readable(document.image):
            raise Flaw("image", "cannot be read", document.image, "replace or remove each")
        kind = PLAIN if document.is_plain else ANSWER
        return [kind, ILLUSTRATED] if document.image else [kind]

    def _image(self, record: Record, turns: tuple[tuple[str, str], ...]) -> Path | Blob | None:
        named = media_of(record.fields.get("image") or record.fields.get("images"), record.place)
        marks = sum(text.count(IMAGE_MARK) for role, text in turns if role == "user")
        if not named and marks:
            raise Flaw("record", f"with {IMAGE_MARK} and no image", record.place, 'add "image", or remove the mark')
        if not named:
            return None
        if len(named) > 1 or marks > 1 or not isinstance(image := named[0], str | Blob):
            problem = "with more or other than one image file"
            raise Flaw("record", problem, record.place, 'keep one, as "image": "name.jpg"')
        if isinstance(image, Blob):
            return image
        folders = [Path(self.image_folder)] if self.image_folder else [record.folder, record.folder / "images"]
        for folder in folders:
            if os.path.isfile(path := files.relative_file(folder, image)):
                return path
        raise Flaw("image", f"cannot be found in {folders[0]}", image, "give --image-folder, or correct the names")


def _turns(record: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    listed = record.get("conversations") or record.get("messages")
    if isinstance(listed, list) and all(isinstance(turn, dict) for turn in listed):
        turns = []
        for turn in map(files.lower_keys, listed):
            role = ROLES.get((files.first_text(turn, ("from", "role")) or "").strip().lower())
            text = files.first_text(turn, ("value", "content"))
            if not role or not text:
                return ()
            turns.append((role, text))
        return tuple(turns) if turns[0][0] != ANSWER and any(role == ANSWER for role, _ in turns) else ()
    prompt = "\n\n".join(filter(None, (files.first_text(record, (key,)) for key in PROMPT_KEYS)))
    if prompt and (answer := files.first_text(record, ANSWER_KEYS)):
        return ("user", prompt), (ANSWER, answer)
    return ((PLAIN, text),) if (text := files.first_text(record, ("text",))) else ()

"""The samples of a denoiser: stored features where a record has them, and else an image or a clip with its caption."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recipes.datasets import files
from recipes.datasets.cache import Cache, is_cache, mismatches
from recipes.datasets.features import features_of, has_features
from recipes.datasets.files import Flaw
from recipes.datasets.folder import Folder, is_loose
from recipes.datasets.formats import is_marked, open_shards
from recipes.datasets.images import is_readable
from recipes.datasets.records import Blob, Record, RecordSource, Tensor, media_of
from recipes.datasets.survey import Reader, refuse
from recipes.datasets.videos import frame_count
from recipes.files.text import DataError, read_text
from recipes.models.denoiser import DenoiserPlan
from recipes.spec.faults import RecipeError, refusal, some

IMAGE_KEYS = ("file", "image", "images", "img", "jpg", "png", "image/encoded", "image_raw", "file_name")
VIDEO_KEYS = ("file", "video", "mp4", "file_name")
STORED, RAW, UNENCODED = "stored", "raw", "unencoded"  # the last are raw, where features were looked for in shards


@dataclass(frozen=True)
class Raw:
    file: Path | Blob
    caption: str
    place: str


def _packed(path: Path, first_only: bool = False) -> RecordSource | None:
    if is_cache(path):
        return Cache(path)
    return open_shards(path, first_only) if is_marked(path) or not is_loose(path) else None


def holds_features(path: Path) -> bool:
    """Whether the data is a cache, or its first record has stored features.

    False for data that cannot be read, which the checks then name.
    """
    try:
        return is_cache(path) or bool((records := _packed(path, first_only=True)) and has_features(records[0]))
    except (DataError, RecipeError):
        return False


class Media(Reader):
    def __init__(self, plan: DenoiserPlan) -> None:
        path, self.frames = plan.data.location, plan.data.frame_count
        self.shapes = plan.architecture.feature_shapes(plan.data)
        # A plan for another machine's files cannot know what they hold, so only the user's own word rules features out.
        self.takes_features = plan.data.encoded or not plan.was_given("encoded")
        self.noun = "clip" if self.frames > 1 else "image"
        self.suffixes: tuple[str, ...] = files.VIDEO_SUFFIXES if self.frames > 1 else files.IMAGE_SUFFIXES
        self.layout = f"x{self.suffixes[0]} beside x.txt, or a metadata.jsonl or metadata.csv with file_name and text"
        records = _packed(path)
        if records is None and not os.path.isdir(path):
            problem = "is neither a folder nor a shard" if os.path.exists(path) else "does not exist"
            fix = f"name a cache, shards, or a folder of {self.noun}s with captions: {self.layout}"
            raise refusal("data", f"--data {path} {problem}", fix)
        self.records = Folder(path, self.suffixes) if records is None else records
        if isinstance(records, Cache):
            refuse(mismatches(records.manifest, plan, path))
        if not self.records:
            message = f"--data {path} holds no {self.noun}s ({' '.join(self.suffixes)})"
            raise refusal("data", message, f"put them there: {self.layout}")

    def __getitem__(self, index: int) -> dict[str, Tensor] | Raw:
        record = self.records[index]
        if self.takes_features and (features := features_of(record, self.shapes)):
            return features
        return Raw(self._file(record), self._caption(record), record.place)

    def examine(self, index: int) -> list[str]:
        if not isinstance(sample := self[index], Raw):
            return [STORED]
        stored = frame_count(sample.file, self.frames) if self.frames > 1 else int(is_readable(sample.file))
        if stored == 0:
            raise Flaw("file", f"cannot be read as {self.noun}s", sample.place, "replace or remove each")
        if stored is not None and stored < self.frames:
            problem = f"shorter than --frames {self.frames}"
            raise Flaw(self.noun, problem, f"{sample.place} ({stored})", "lower --frames, or remove each")
        return [UNENCODED if self.takes_features and not isinstance(self.records, Folder) else RAW]

    def _file(self, record: Record) -> Path | Blob:
        keys = VIDEO_KEYS if self.frames > 1 else IMAGE_KEYS
        found = next((media for key in keys if (media := media_of(record.fields.get(key), record.place))), [])
        if not found:
            wanted = f"{keys[1]} and text"
            if self.takes_features:
                wanted = f"{' and '.join(self.shapes)}, or {wanted}"
            problem = f"with no {self.noun}, only {some(sorted(record.fields)) or 'a name'}"
            raise Flaw("record", problem, record.place, f"give each {wanted}")
        if len(found) > 1:
            raise Flaw("record", f"with more than one {self.noun}", record.place, "keep one")
        if isinstance(file := found[0], Blob):
            return file
        path = file if isinstance(file, Path) else files.relative_file(record.folder, str(file))
        if not os.path.isfile(path):
            raise Flaw("file", "cannot be found", record.place, "correct its name, or remove the record")
        if path.suffix.lower() not in self.suffixes:
            raise Flaw("file", f"cannot be read as {self.noun}s", record.place, "replace or remove each")
        return path

    def _caption(self, record: Record) -> str:
        fields: dict[str, Any] = record.fields
        if isinstance(file := fields.get("caption_file"), Path):
            try:
                fields = {"text": read_text(file)}
            except DataError as error:
                raise Flaw("caption", "cannot be read", error, "save it as UTF-8") from None
        if caption := files.first_text(fields, files.CAPTION_KEYS):
            return caption.strip()
        how = self.layout if isinstance(self.records, Folder) else "a field called text, caption or prompt"
        raise Flaw(
            self.noun, "without a caption", record.place, f"add the captions ({how}), or remove the {self.noun}s"
        )

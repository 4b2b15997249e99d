"""The samples of a denoiser: stored features where a record has them, and else an image or a clip with its caption."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from recipes.datasets import files, images, videos
from recipes.datasets.cache import Cache, is_cache, mismatches
from recipes.datasets.captions import caption_of, listed_captions
from recipes.datasets.features import features_of, has_features
from recipes.datasets.fields import Fields
from recipes.datasets.files import Flaw
from recipes.datasets.folder import MASK_FILE, Folder, is_loose
from recipes.datasets.formats import format_of, is_marked, open_shards
from recipes.datasets.held_out import validation_plan
from recipes.datasets.index.stamps import digest_of
from recipes.datasets.index.store import stamp_of
from recipes.datasets.parts import WithParts
from recipes.datasets.reader import Facts, Note, Reader, refuse
from recipes.datasets.records import Blob, Record, RecordSource, Tensor, media_of, start_of
from recipes.datasets.references import References, columns_of
from recipes.datasets.views import Runs
from recipes.files.text import DataError
from recipes.models.buckets import Size, lost_share, nearest
from recipes.models.denoiser import REFERENCES, DenoiserPlan
from recipes.spec.data import Captioned
from recipes.spec.faults import RecipeError, refusal, some

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_KEYS = ("file", "image", "images", "img", "jpg", "png", "image/encoded", "image_raw", "file_name")
VIDEO_KEYS = ("file", "video", "mp4", "file_name")
STORED, RAW, UNENCODED = "stored", "raw", "unencoded"  # the last are raw, where features were looked for in shards
CROPPED = "cropped"
LOOKED_AT, MOST_ENLARGED = 20, 2
SMALL = Note("under half the size that is trained at, and so blurred", "remove them, or lower --height and --width")
HDR = Note("in HDR, whose colours are converted and whose highlights are clipped", "none, or tone-map them first")
OTHER_SHAPE = Note("with a reference image of another shape, which is cropped to its own", "none, or pad the reference")
NOTABLE_CROP = 0.2  # of an image's area


@dataclass(frozen=True)
class Raw:
    file: Path | Blob
    caption: str
    place: str
    mask: Path | None = None  # where it is white, the loss counts in full
    references: tuple[Path | Blob, ...] = ()
    is_clip: bool = False


def _packed(path: Path, first_only: bool = False, encoding: str | None = None) -> RecordSource | None:
    if is_cache(path):
        return Cache(path)
    return open_shards(path, first_only, encoding) if is_marked(path) or not is_loose(path) else None


def holds_features(path: Path, encoding: str | None) -> bool:
    """Whether the data is a cache, or its first record has stored features.

    False for data that cannot be read, which the checks then name.
    """
    try:
        return is_cache(path) or bool((records := _packed(path, True, encoding)) and has_features(records[0]))
    except (DataError, RecipeError):
        return False


def references_in(data: Captioned) -> int | None:
    """How many reference images the first record has. None for data that cannot be read."""
    path = Path(data.sources[0].path)
    try:
        if is_cache(path):
            return Cache(path).manifest.features.get(REFERENCES, [0])[0]
        records = _packed(path, True, data.data_encoding) or Folder(
            replace(data, path=str(path)), set(files.IMAGE_SUFFIXES), stamp_of(path)
        )
        fields = records[0].fields
        return sum(len(media_of(fields[name], "")) for name in columns_of(fields))
    except (DataError, RecipeError, OSError, IndexError):
        return None


def _lists_captions(records: RecordSource) -> bool:
    """Goes by the first records, so that a set without lists is not read once more."""
    first = records.many(range(min(len(records), LOOKED_AT))) if len(records) else ()
    return any(isinstance(each, Record) and listed_captions(each.fields) for each in first)


class Media(Reader):
    data: Captioned

    def __init__(self, plan: DenoiserPlan) -> None:
        self.plan = plan
        self.model, self.data = model, data = plan.architecture, plan.data
        path, self.frames, self.rate = data.location, data.frame_count, model.frame_rate or 1
        self.shapes, self.sizes = model.feature_shapes(data), model.sizes(data)
        # A plan for another machine's files cannot know what they hold, so only the user's own word rules features out.
        self.takes_features = data.encoded or not plan.was_given("encoded")
        self.noun = "clip" if self.frames > 1 else "image"
        usual = files.VIDEO_SUFFIXES if self.frames > 1 else files.IMAGE_SUFFIXES
        self.lengths = sorted({self.frames_in(size) for size in self.sizes}, reverse=True)
        self.suffixes = {*usual, *([*files.IMAGE_SUFFIXES, *images.readable_suffixes()] if 1 in self.lengths else ())}
        self.layout = f"x{usual[0]} beside x.txt, or a metadata.jsonl or metadata.csv with file_name and text"
        self.references = References(data)
        self.settings = self.shapes, self.sizes, self.rate, self.takes_features, digest_of(self.references.files())
        stamp = stamp_of(path) if os.path.isdir(path) and not (is_cache(path) or is_marked(path)) else None
        has_shards = not stamp or any(format_of(Path(each)) for each in stamp.watched)
        records = _packed(path, encoding=data.data_encoding) if has_shards else None
        if records is None and stamp:
            records = Folder(data, self.suffixes, stamp)
        if records is None:
            problem = "is neither a folder nor a shard" if os.path.exists(path) else "does not exist"
            fix = f"name a cache, shards, or a folder of {self.noun}s with captions: {self.layout}"
            fix = "name the folder that holds it and the images" if path.suffix.lower() == ".toml" else fix
            raise refusal("data", f"--data {path} {problem}", fix)
        self.source = self.records = records
        if not data.encoded and _lists_captions(records):
            self.records = WithParts(records, lambda each: len(listed_captions(each.fields) or "1"), (path, "captions"))
        if isinstance(records, Cache):
            refuse(mismatches(records.manifest, plan, path))
            if buckets := records.manifest.buckets:
                self.sizes = [tuple(size) for *size, _ in buckets]
                self.known_sizes = Runs(count for *_, count in buckets)
        if not self.records:
            message = f"--data {path} holds no {self.noun}s ({' '.join(usual)})"
            raise refusal("data", message, f"put them there: {self.layout}")
        self._repeated: dict[Path, Size] = {}  # the files that have been decoded, where they come up again

    def __getitem__(self, index: int) -> dict[str, Tensor] | Raw:
        return self._read(index)[0]

    def content(self, index: int) -> list[bytes]:
        """Its image or clip, or their latents, whatever the caption."""
        sample = self[index]
        return [start_of(sample.file) if isinstance(sample, Raw) else bytes(sample["latents"].data)]

    def of_val_data(self) -> "Media":
        return Media(validation_plan(self.plan))

    def examine(self, index: int) -> Facts:
        return self.examined(index)[1]

    def examined(self, index: int) -> tuple[dict[str, Tensor] | Raw, Facts]:
        sample, facts = self._read(index)
        if not isinstance(sample, Raw):
            facts.kinds.append(STORED)
            return sample, facts
        facts.kinds.append(UNENCODED if self.takes_features and not isinstance(self.source, Folder) else RAW)
        size, frames = self._clip_size(sample, facts) if sample.is_clip else (self._image_size(sample), 1)
        shapes = len(self.sizes) // len(self.lengths)  # each length has them all
        facts.size = self.lengths.index(frames) * shapes + nearest(self.sizes[:shapes], size)
        if sample.mask and not ((found := images.upright_size(sample.mask)) and lost_share(found, size) < 0.02):
            raise Flaw("mask", "cannot be read, or lacks its image's shape", sample.mask, "replace or remove each")
        for reference in sample.references:
            if not (own_size := images.upright_size(reference)):
                raise Flaw("reference image", "cannot be read", sample.place, "replace or remove each")
            facts.notes += [OTHER_SHAPE] if lost_share(own_size, size) > 0.02 else []
        if max(wanted / own for wanted, own in zip(self.sizes[facts.size][:2], size, strict=True)) > MOST_ENLARGED:
            facts.notes.append(SMALL)
        if (lost := lost_share(size, self.sizes[facts.size])) > 0.01:
            facts.kinds.append(CROPPED)
        if lost > NOTABLE_CROP:
            fix = "crop them yourself" if self.data.buckets else "--buckets, which keeps their shapes"
            facts.notes.append(Note(f"cropped about the centre by more than {NOTABLE_CROP:.0%}", fix))
        return sample, facts

    def frames_in(self, size: Size) -> int:
        return size[2] if len(size) > 2 else self.frames

    def frames_of(self, sample: Raw, count: int) -> list["Image"]:
        if not sample.is_clip:
            return [images.open_rgb(sample.file)]
        if len(frames := videos.first_frames(sample.file, count, self.rate)) < count:
            raise DataError(f"{sample.file} has {len(frames)} frames, fewer than {count}")
        return frames

    def _read(self, index: int) -> tuple[dict[str, Tensor] | Raw, Facts]:
        record = self.records[index]
        fields, facts = Fields(record.fields, record.place, self.data.data_encoding), Facts(record.place)
        facts.size = self.known_sizes[index] if self.known_sizes else 0
        shapes = self.model.shapes_at(self.data, self.sizes[facts.size]) if self.known_sizes else self.shapes
        if self.takes_features and (features := features_of(record, shapes)):
            used = set(map(id, features.values()))
            facts.unused = [name for name, value in fields.left.items() if id(value) not in used]
            return features, facts
        file, is_clip = self._file(record, fields)
        number = self.records.part(index) if self.records is not self.source else None
        if not (caption := caption_of(fields, self.data.trigger, facts, number)):
            how = self.layout if isinstance(self.source, Folder) else "a field called text, caption or prompt"
            fix = f"add the captions ({how}), give --trigger to stand for them, or remove the {self.noun}s"
            raise Flaw(self.noun, "without a caption", record.place, fix)
        mask = fields.take(MASK_FILE)
        references = self.references.of(record, fields, file) if "control_data" in self.model.offers else ()
        facts.unused = list(fields.left)
        facts.files += [each for each in (file, mask, *references) if isinstance(each, Path)]
        return Raw(file, caption, record.place, mask, references, is_clip), facts

    def _image_size(self, sample: Raw) -> Size:
        file = sample.file
        size = self._repeated.get(file) if isinstance(file, Path) else None
        size = size or images.upright_size(file)
        if not size:
            raise self._unreadable(sample.place)
        if isinstance(file, Path) and isinstance(self.source, Folder) and self.source.repeats:
            self._repeated[file] = size
        return size

    def _clip_size(self, sample: Raw, facts: Facts) -> tuple[Size, int]:
        """Its height and width, and the frames that are taken of it."""
        if not videos.can_read_clips():
            facts.notes.append(Note("not decoded, for lack of PyAV", "pip install '.[data]' in the checkout"))
            return self.sizes[0], self.frames
        if not (clip := videos.examine_clip(sample.file, self.frames, self.rate)):
            raise self._unreadable(sample.place)
        if not (frames := next((count for count in self.lengths if count <= clip.frames), None)):
            least = f"{self.lengths[-1]} frames" if self.data.buckets else f"--frames {self.frames}"
            fix = "remove each" if self.data.buckets else "give --buckets, which takes any length, or lower --frames"
            raise Flaw(
                self.noun, f"shorter than {least} at {self.rate} a second", f"{sample.place} ({clip.frames})", fix
            )
        if clip.repeats_frames:
            problem = f"with fewer than {self.rate} frames a second, so that some are shown twice"
            facts.notes.append(Note(problem, "none, or interpolate them first"))
        facts.notes += [HDR] if clip.is_hdr else []
        return (clip.height, clip.width), frames

    def _unreadable(self, place: str) -> Flaw:
        return Flaw("file", f"cannot be read as {self.noun}s", place, "replace or remove each")

    def _file(self, record: Record, fields: Fields) -> tuple[Path | Blob, bool]:
        """A record's file, and whether it is read as a clip."""
        keys = (*(VIDEO_KEYS if self.frames > 1 else ()), *(IMAGE_KEYS if 1 in self.lengths else ()))
        members = [name for name in fields.left if name in self.suffixes]  # of a shard, in a rarer format
        key = next((key for key in (*keys, *members) if media_of(fields.left.get(key), record.place)), None)
        if key is None:
            wanted = f"{keys[1]} and text"
            if self.takes_features:
                wanted = f"{' and '.join(self.shapes)}, or {wanted}"
            problem = f"with no {self.noun}, only {some(sorted(record.fields)) or 'a name'}"
            raise Flaw("record", problem, record.place, f"give each {wanted}")
        file, *others = media_of(fields.take(key), record.place)
        if others:
            raise Flaw("record", f"with more than one {self.noun}", record.place, "keep one")
        if isinstance(file, Blob):
            return file, self.frames > 1 and (key in VIDEO_KEYS or f".{key.lstrip('.')}" in files.VIDEO_SUFFIXES)
        path = file if isinstance(file, Path) else files.relative_file(record.folder, str(file))
        if not os.path.isfile(path):
            raise Flaw("file", "cannot be found", record.place, "correct its name, or remove the record")
        if path.suffix.lower() not in self.suffixes:
            raise self._unreadable(record.place)
        return path, self.frames > 1 and path.suffix.lower() in files.VIDEO_SUFFIXES

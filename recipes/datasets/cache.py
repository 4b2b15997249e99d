"""A cache: a manifest, and the numbered shards of encoded samples that it calls for.

The manifest is written first and never changes, and a shard appears whole or not at all. So a cache is finished when
all its shards exist, and nothing that reads one writes to it.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, asdict, dataclass, fields
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from recipes.datasets.formats import require_tfrecord, safetensors, tfrecord
from recipes.datasets.index.stamps import digest_of
from recipes.datasets.records import Record, RecordSource
from recipes.files.paths import visible_files
from recipes.files.text import DataError, read_text
from recipes.models.denoiser import DenoiserPlan
from recipes.spec.faults import Findings, refusal, shown, some
from recipes.spec.options import as_typed

VERSION = 1
KIND = "megarecipes cache"
MANIFEST = "manifest.json"
FORMATS = ("safetensors", "tfrecord")
AGAIN = "prepare the cache again, in a new folder"
SIZES = ("height", "width", "frames", "text_length")


@dataclass(frozen=True)
class Manifest:
    # What a recipe must match.
    encoders: str | None  # None for a twin's seeded ones
    encoders_digest: str | None  # of a local folder, which may then be moved
    height: int
    width: int
    frames: int
    text_length: int
    precision: str  # of the text encoders
    features: dict[str, list[int]]
    # What a second `prepare` must match too.
    source_digest: str
    format: str
    shard_size: int
    samples: int
    skipped: int
    # A manifest may lack these.
    trigger: str | None = None
    has_repeats: bool = False
    buckets: Sequence[Sequence[int]] = ()  # the size and then the samples of each. They are stored one after another.

    @cached_property
    def runs(self) -> list[tuple[range, range]]:
        """The samples and the shards of each bucket. A shard has samples of one shape."""
        counts = [count for *_, count in self.buckets] or [self.samples]
        samples, shards = (
            pairwise([0, *accumulate(each)]) for each in (counts, [-(-n // self.shard_size) for n in counts])
        )
        return [(range(*own), range(*files)) for own, files in zip(samples, shards, strict=True)]

    @property
    def shards(self) -> int:
        return self.runs[-1][1].stop

    def place(self, index: int) -> tuple[int, int]:
        """The shard and the row of a sample."""
        samples, shards = next(run for run in self.runs if index in run[0])
        shard, row = divmod(index - samples.start, self.shard_size)
        return shards[shard], row

    def name(self, shard: int) -> str:
        return f"shard-{shard:05}.{self.format}"

    def indices(self, shard: int) -> range:
        samples, shards = next(run for run in self.runs if shard in run[1])
        return samples[(shard - shards.start) * self.shard_size :][: self.shard_size]

    def missing(self, folder: Path) -> list[int]:
        present = set(os.listdir(folder))
        return [shard for shard in range(self.shards) if self.name(shard) not in present]

    def as_bytes(self) -> bytes:
        return json.dumps({"version": VERSION, "kind": KIND, **asdict(self)}, indent=2).encode() + b"\n"


def is_cache(folder: Path) -> bool:
    """Whether the folder is one of our caches.

    Other tools write a manifest.json too. TFRecord shards without a manifest are no cache, and are read as plain
    shards.
    """
    try:
        with open(folder / MANIFEST, "rb") as file:
            return KIND.encode() in file.read(2**16) or any(
                (folder / f"shard-00000.{each}").exists() for each in FORMATS
            )
    except OSError:
        return os.path.exists(folder / "shard-00000.safetensors")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        stored = json.loads(read_text(path, 2**16))
        if (version := stored.get("version")) != VERSION:
            message = f"{path} has version {shown(version)}, and this release reads version {VERSION}"
            raise refusal("cache", message, f"upgrade megarecipes, or {AGAIN}")
        manifest = Manifest(
            **{
                each.name: stored[each.name]
                for each in fields(Manifest)
                if each.name in stored or each.default is MISSING
            }
        )
        counts = [
            manifest.samples,
            manifest.shard_size,
            *(n for h, w, *frames, count in manifest.buckets for n in (h, w, *frames, count)),
        ]
    except (DataError, RecursionError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise refusal("cache", f"{path} is not a whole manifest ({error})", AGAIN) from None
    if manifest.format not in FORMATS or not all(type(count) is int and 0 < count < 2**40 for count in counts):
        raise refusal("cache", f"{path} has an impossible format, samples or shard_size", AGAIN)
    if manifest.runs[-1][0].stop != manifest.samples:
        raise refusal("cache", f"the buckets of {path} do not add up to its samples", AGAIN)
    return manifest


def settings_of(plan: DenoiserPlan) -> dict[str, Any]:
    """The fields of a manifest that follow from a recipe."""
    data = plan.data
    return {
        "encoders": data.encoders,
        "encoders_digest": _encoders_digest(Path(data.encoders))
        if data.encoders and os.path.isdir(data.encoders)
        else None,
        **{name: data.frame_count if name == "frames" else getattr(data, name) for name in SIZES},
        "precision": "fp32" if plan.training.precision == "fp32" else "bf16",
        "features": {name: list(shape) for name, shape in plan.architecture.feature_shapes(data).items()},
    }


def mismatches(manifest: Manifest, plan: DenoiserPlan, folder: Path) -> Findings:
    wanted, stored = settings_of(plan), asdict(manifest)
    for name in (*SIZES, "precision"):
        if stored[name] != wanted[name]:
            theirs, ours = as_typed(name, stored[name]), as_typed(name, wanted[name])
            yield f"{folder} was prepared with {theirs}, and this recipe has {ours}", f"{theirs}; or {AGAIN}"
    if plan.data.buckets != bool(manifest.buckets):
        theirs = as_typed("buckets", bool(manifest.buckets))
        yield f"{folder} was prepared with {theirs}", f"{theirs}; or {AGAIN}"
    if plan.data.val_fraction and manifest.has_repeats:
        yield f"{folder} holds repeats, so a held-out sample would be trained on too", "give --val-data"
    if plan.data.trigger not in (None, manifest.trigger):
        theirs = as_typed("trigger", manifest.trigger) if manifest.trigger else "no --trigger"
        yield f"{folder} was prepared with {theirs}, and its captions are encoded", f"drop --trigger; or {AGAIN}"
    identity = "encoders_digest" if stored["encoders_digest"] and wanted["encoders_digest"] else "encoders"
    if stored[identity] != wanted[identity]:
        theirs, ours = (
            as_typed("encoders", each) if each else "a twin's seeded encoders"
            for each in (manifest.encoders, wanted["encoders"])
        )
        if theirs == ours:
            yield f"the files of {ours} have changed since {folder} was prepared", AGAIN
        else:
            fix = theirs if manifest.encoders else "use that twin, without --encoders"
            yield f"{folder} was prepared with {theirs}, and this recipe has {ours}", f"{fix}; or {AGAIN}"
    if stored["features"] != wanted["features"] and all(stored[name] == wanted[name] for name in SIZES):
        yield f"{folder} holds {stored['features']}, and {plan.model} takes {wanted['features']}", AGAIN


def conflicts(folder: Path, plan: DenoiserPlan, layout: Mapping[str, Any]) -> Findings:
    """The reasons why `prepare` cannot go on with the cache in `folder`.

    `layout` holds more fields that its manifest must match.
    """
    manifest, elsewhere = read_manifest(folder), "name a new folder in --out"
    yield from mismatches(manifest, plan, folder)
    changed = {name: theirs for name, ours in layout.items() if (theirs := getattr(manifest, name)) != ours}
    if not (plan.data.encoded or plan.data.trigger) and manifest.trigger:
        changed["trigger"] = manifest.trigger
    flags = ("format", "shard_size", "trigger")
    for typed in (as_typed(name, changed.pop(name)) for name in flags if name in changed):
        yield f"{folder} was prepared with {typed}", f"{typed}; or {elsewhere}"
    if changed:
        yield f"{folder} was prepared from other files than --data {plan.data.path} holds now", elsewhere


def _encoders_digest(folder: Path) -> str:
    """A hash of the size, the start and the end of each encoder file. Reading all of the weights would take minutes."""
    digest = hashlib.sha256()
    for path in visible_files(folder):
        name = path.relative_to(folder).as_posix()
        if name.startswith(("vae/", "text_encoder", "tokenizer")):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                digest.update(os.fsencode(name) + file.read(2**20))
                file.seek(max(path.stat().st_size - 2**20, 0))
                digest.update(str(file.tell()).encode() + file.read())
    return digest.hexdigest()


def source_digest(source: Path) -> str:
    """A hash of the name, the size and the time of change of each file."""
    digest = hashlib.sha256()
    hidden = visible_files(source / ".nv-meta")
    for path in (*visible_files(source), *hidden) if source.is_dir() else [source]:
        with contextlib.suppress(OSError):
            status = path.stat()
            digest.update(ascii((os.path.relpath(path, source), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()


class Cache(RecordSource):
    """Reads a cache. A bucket's samples are of one size, so their places follow from their numbers."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, read_manifest(folder)
        if missing := [self.manifest.name(shard) for shard in self.manifest.missing(folder)]:
            message = f"{folder} is unfinished; of {self.manifest.shards:,} shards, it lacks {some(missing)}"
            raise refusal("cache", message, "run the same `megarecipes prepare` again")
        if self.manifest.format == "tfrecord":
            require_tfrecord()
        self.files = [folder / name for name in (MANIFEST, *map(self.manifest.name, range(self.manifest.shards)))]

    @cached_property
    def state(self) -> str:  # type: ignore[override]
        return digest_of(self.files)

    @property
    def suspects(self) -> list[int]:  # type: ignore[override]
        """The samples that may be cut short: those of a bucket's last shard, and of any that is below its largest."""
        short = []
        for _, shards in self.manifest.runs:
            sizes = {shard: os.path.getsize(self.folder / self.manifest.name(shard)) for shard in shards}
            full = max(sizes.values())
            short += [shard for shard, size in sizes.items() if size < full or shard == shards[-1]]
        return [index for shard in short for index in self.manifest.indices(shard)]

    def __len__(self) -> int:
        return self.manifest.samples

    def __getitem__(self, index: int) -> Record:
        if index >= len(self):
            raise IndexError(index)
        shard, row = self.manifest.place(index)
        path = self.folder / self.manifest.name(shard)
        if self.manifest.format == "tfrecord":
            return tfrecord.read_record(path, row * tfrecord.first_size(path))
        return safetensors.read_row(path, row)

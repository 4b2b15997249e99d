"""The formats that hold many samples in a file, and how to tell which one a path is."""

import importlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from recipes.datasets.index.stamps import HOLDS_MANY, files_below
from recipes.datasets.records import RecordSource
from recipes.spec.faults import plural, refusal, some

# In order of precedence: img2dataset writes a Parquet table beside each tar.
NAMES = {
    "tar": r"\.(tar|tgz)(\.\w+)?$",
    "tfrecord": r"\.tfrec(ords?)?([-.][\w.-]+)?$",
    "parquet": r"\.parquet$",
    "arrow": r"\.arrow$",
}
COMPRESSED = (".gz", ".tgz", ".gzip", ".bz2", ".xz", ".zst", ".zlib")
SIDECARS = (".idx", ".index", ".json", ".lock", ".md5", ".sha256", ".tmp")
HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|eval|dev)(?![a-z])")
ENERGON, HUGGING_FACE = ".nv-meta", ("state.json", "dataset_dict.json")


def format_of(path: Path) -> str | None:
    name = path.name.lower()
    found = (kind for kind, pattern in NAMES.items() if re.search(pattern, name) and not name.endswith(SIDECARS))
    return next(found, None)


def is_marked(folder: Path) -> bool:
    """Whether the folder has a file that marks it as an Energon set or a saved Hugging Face dataset."""
    return any(os.path.exists(folder / name) for name in (ENERGON, *HUGGING_FACE))


def open_shards(path: Path, first_only: bool = False, encoding: str | None = None) -> RecordSource | None:
    """The records of the shards at `path`, or None if there are none. `first_only` opens only the first shard."""
    most = 1 if first_only else None
    if os.path.isdir(path / ENERGON):
        _require("braceexpand", "an Energon set")
        from recipes.datasets.formats.energon import Energon

        return Energon(path / ENERGON, most, encoding)
    if is_marked(path):
        from recipes.datasets.formats.arrow import saved_dataset

        return saved_dataset(path, most)
    below = (Path(each) for each in files_below(path) if HOLDS_MANY.search(os.path.basename(each)))
    found = sorted(filter(format_of, below if os.path.isdir(path) else [path]), key=in_listed_order)
    kind = next((kind for kind in NAMES if kind in map(format_of, found)), None)
    if kind is None or not os.path.exists(path):
        return None
    shards, left_out = training_split([each for each in found if format_of(each) == kind], path)
    if packed := [each.name for each in shards if each.name.lower().endswith(COMPRESSED)]:
        message = f"{plural(len(packed), 'shard')} cannot be read in shuffled order while compressed: {some(packed)}"
        raise refusal("data", message, "decompress them")
    records = _open(kind, shards[:most], encoding, first_only)
    if left_out:
        leave_out_splits(records, left_out, path)
    return records


def in_listed_order(path: Path) -> tuple[tuple[str, ...], str]:
    """A key that sorts a folder's own files before those of its subfolders."""
    return path.parent.parts, path.name


def leave_out_splits(records: RecordSource, files: list[Path], root: Path) -> None:
    names = sorted(os.path.relpath(each, root) for each in files)
    records.notes, records.files = [*records.notes, splits_note(len(names), some(names))], [*records.files, *files]


def splits_note(count: int, names: str) -> tuple[str, str]:
    return f"only the train split is read, and not {plural(count, 'file')}: {names}", "name another split in --data"


def _open(kind: str, shards: list[Path], encoding: str | None, first_only: bool) -> RecordSource:
    if kind == "tar":
        from recipes.datasets.formats.tar import WebDataset

        return WebDataset(shards, encoding)
    if kind == "tfrecord":
        require_tfrecord()
        from recipes.datasets.formats.tfrecord import TFRecords

        return TFRecords(shards)
    from recipes.datasets.formats.arrow import Tables

    return Tables(shards, copies=not first_only)


def training_split(shards: Iterable[Path], root: Path) -> tuple[list[Path], list[Path]]:
    """The files to train on, and those that are held out beside some that are named train."""
    names = {shard: os.path.relpath(shard, root) for shard in shards}
    training = [shard for shard, name in names.items() if "train" in name.lower()]
    held = {shard for shard, name in names.items() if training and HELD_OUT.search(name.lower())} - set(training)
    return [shard for shard in names if shard not in held], sorted(held)


def require_tfrecord() -> None:
    _require("google_crc32c", "TFRecord")
    _require("google.protobuf", "TFRecord")


def _require(module: str, purpose: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError:
        raise refusal("data", f"reading {purpose} needs {module}", "pip install '.[data]' in the checkout") from None

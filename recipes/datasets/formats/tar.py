"""WebDataset: tar files, in which the members that share a name up to its first dot are one sample.

The webdataset package only streams, so it cannot give sample n. It also unpickles members, which this never does.
"""

import io
import json
import tarfile
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from tokenize import TokenError
from typing import Any

from recipes.datasets import files
from recipes.datasets.files import Flaw, Undecodable
from recipes.datasets.records import REPLACE, Blob, Record, Scanned, Tensor, damaged, read_at
from recipes.files.paths import is_litter
from recipes.files.text import EncodingError, decode_text

TEXT = ("txt", "text", "caption")
NPY_TYPES = {"<f2": "F16", "<f4": "F32", "<f8": "F64"}
Entry = tuple[str, dict[str, tuple[int, int]]]  # a sample's key, and the offset and size of each extension


class WebDataset(Scanned):
    def __init__(self, shards: Sequence[Path], encoding: str | None = None, settings: object = None) -> None:
        self.encoding = encoding
        super().__init__(shards, settings)

    def scan(self, shard: Path) -> Iterator[Entry]:
        samples: list[Entry] = []
        latest: dict[str, Entry] = {}  # `tar cf` leaves a sample's members apart
        try:
            for member in _members(shard):
                *folders, name = parts = [part for part in member.name.split("/") if part != "."] or [""]
                stem, _, extension = name.partition(".")
                if member.isfile() and extension and not any(map(is_litter, parts)):
                    key, extension = "/".join([*folders, stem]), extension.lower()
                    if key not in latest or extension in latest[key][1]:
                        latest[key] = (key, {})
                        samples.append(latest[key])
                    latest[key][1][extension] = (member.offset_data, member.size)
        except Flaw:
            yield from samples[:-1]  # the last may lack members
            raise
        yield from samples

    def read(self, shard: Path, entry: Entry) -> Record:
        key, members = entry
        place, parts = f"{key} in {shard}", {}
        for extension, span in members.items():
            name = f"{key}.{extension} in {shard}"
            try:
                parts[extension] = _decode(extension.rpartition(".")[2], read_at(shard, *span), name, self.encoding)
            except EncodingError as error:
                raise Undecodable(error) from None
            except (ValueError, TypeError, KeyError, RecursionError, SyntaxError, TokenError):
                raise Flaw("member", "cannot be read", name, REPLACE) from None
        return Record(place, self.fields(parts), shard.parent)

    def fields(self, parts: dict[str, Any]) -> dict[str, Any]:
        """A sample's fields: those of its JSON member, overridden by its text, media and array members.

        Any other member, and any that a later one displaces, is a field under its extension.
        """
        described = parts.get("json", {})
        fields = files.lower_keys(described) if isinstance(described, dict) else {"conversations": described}
        media: dict[str, list[Blob]] = {}
        for extension, value in parts.items():
            if isinstance(value, Tensor):
                fields[extension.removesuffix(".npy")] = value
            elif isinstance(value, str) and (extension in TEXT or extension.removesuffix(".txt") in files.CAPTION_KEYS):
                if fields.get("text", value) != value:
                    fields[f"text beside .{extension}"] = fields["text"]
                fields["text"] = value
            elif f".{extension}".endswith(files.IMAGE_SUFFIXES + files.VIDEO_SUFFIXES):
                kind = "image" if f".{extension}".endswith(files.IMAGE_SUFFIXES) else "video"
                media.setdefault(kind, []).append(value)
            elif extension != "json":
                fields[f".{extension}"] = value
        return fields | media


def _members(shard: Path) -> Iterator[tarfile.TarInfo]:
    end, size = 0, shard.stat().st_size
    try:
        with tarfile.open(shard, "r:") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # it would keep them all
                yield member
                end = archive.offset if archive.offset <= size else member.offset
    except tarfile.TarError:
        raise damaged(shard, end, "cut short, or not in a tar file") from None
    # tarfile takes a bad header for the end of the archive.
    if any(read_at(shard, end, tarfile.BLOCKSIZE)):
        raise damaged(shard, end, "with a corrupt header")


def _decode(suffix: str, data: bytes, name: str, encoding: str | None) -> Any:
    if suffix == "json":
        return json.loads(decode_text(data, name, encoding))
    if suffix in TEXT:
        return decode_text(data, name, encoding)
    return (_array(data) if suffix == "npy" else None) or Blob(data, name)


def _array(data: bytes) -> Tensor | None:
    """Decode a .npy file of floats."""
    import numpy

    start = data.index(b"\n", 12) + 1
    shape, is_by_column, dtype = _header(data[:start])
    if dtype.str not in NPY_TYPES:
        return None
    values = numpy.frombuffer(data, dtype, offset=start).reshape(shape, order="F" if is_by_column else "C")
    return Tensor(NPY_TYPES[dtype.str], shape, values.tobytes())


@lru_cache(1024)
def _header(header: bytes) -> Any:
    """Parsed once for each shape: NumPy calls `ast` for it, which fails now and then on threads in Python 3.11."""
    from numpy.lib import format as npy

    is_short = npy.read_magic(file := io.BytesIO(header)) == (1, 0)
    return npy.read_array_header_1_0(file) if is_short else npy.read_array_header_2_0(file)

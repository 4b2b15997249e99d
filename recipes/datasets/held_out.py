"""The samples that are kept out of training, for validation."""

import contextlib
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from recipes.datasets.index.file import Index, Writer
from recipes.datasets.index.parallel import chunks, on_all_cores
from recipes.datasets.index.progress import progress_bar
from recipes.datasets.index.store import stored
from recipes.datasets.order import index_at
from recipes.datasets.reader import Reader
from recipes.files.text import DataError
from recipes.spec.data import Data
from recipes.spec.faults import RecipeError, plural, refusal
from recipes.spec.plan import P

AT_ONCE = 256


def validation_plan(plan: P) -> P:
    """The plan whose --data has the held-out samples."""
    data = plan.data
    return (
        replace(plan, data=replace(data, path=data.val_data, val_data=None, val_fraction=None))
        if data.val_data
        else plan
    )


def split(reader: Reader, good: Sequence[int], held_out: bool, state: object) -> Index:
    """The `places` in `good` of the records to train on, or else of those to validate on, each once.

    Training has no copy of a held-out record, and the fact `copies` counts those that it lost for that reason. The
    choice does not follow --seed, so that runs can be compared. A repeat goes where its original does.
    """
    data, records, of_val_data = reader.data, reader.records, None
    if data.val_data:
        with contextlib.suppress(RecipeError, DataError):  # its own check names the cause
            of_val_data = _keys(reader.of_val_data())

    def write(writer: Writer) -> dict[str, Any]:
        keys = _keys(reader).column("keys") if data.is_validated else range(records.distinct)
        held = _chosen(keys, data.val_fraction) if data.val_fraction else () if data.val_data else keys
        banned = set(of_val_data.column("keys")) if of_val_data else {keys[index] for index in held}
        places, count, copies = writer.column("places"), 0, 0
        for place, index in enumerate(good):
            is_banned = keys[records.original(index)] in banned
            copies += is_banned and index < records.distinct and index not in held
            if index in held if held_out else not is_banned:
                places.append(place)
                count += 1
        if not count:
            raise _none_left(data, len(set(keys)), held_out)
        return {"copies": copies}

    subject = data.path, data.val_fraction, data.val_data, held_out
    return stored("split", subject, (state, of_val_data and of_val_data.digest), write)


def _chosen(keys: Sequence[int], fraction: float) -> set[int]:
    """The first copy of that share of the different records."""
    firsts: dict[int, int] = {}
    for index, key in enumerate(keys):
        firsts.setdefault(key, index)
    different, count = list(firsts.values()), len(firsts)
    return {different[index_at(number, count, 0)] for number in range(max(round(fraction * count), 1))}


def _keys(reader: Reader) -> Index:
    """A hash of each record's content. One that has none, or is bad, gets a number of its own."""

    def key(index: int) -> int:
        content = b""
        with contextlib.suppress(DataError, OSError):
            content = b"\0".join(reader.content(index))
        digest = hashlib.blake2b(content or f"{index} of {reader.data.path!a}".encode(), digest_size=8)
        return int.from_bytes(digest.digest(), signed=True)

    def write(writer: Writer) -> dict[str, Any]:
        keys, count = writer.column("keys"), reader.records.distinct
        with progress_bar("looking for copies of held-out samples", count, "samples") as progress:
            for found in on_all_cores(lambda indices: list(map(key, indices)), chunks(range(count), AT_ONCE)):
                keys.extend(found)
                progress.update(len(found))
        return {}

    return stored("keys", (reader.data.path, type(reader.data).__name__), reader.records.state, write)


def _none_left(data: Data, count: int, held_out: bool) -> RecipeError:
    if data.val_data:
        message = f"every sample of {data.path} is in --val-data too, and none that is held out is trained on"
        return refusal("data", message, "give other samples in --val-data, or --val-fraction in its place")
    message = f"--val-fraction {data.val_fraction:g} of {plural(count, 'sample')} leaves none"
    fix = "give another fraction, or --val-data; copies of a sample count as one"
    return refusal("data", f"{message} to {'validate' if held_out else 'train'} on", fix)


def token_span(count: int, data: Data, held_out: bool) -> slice:
    """The same for a file of tokens, whose end is held out."""
    border = count - max(round(data.val_fraction * count), 2) if data.val_fraction else count
    return slice(border, count) if held_out and data.val_fraction else slice(0, border)

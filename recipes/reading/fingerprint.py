"""A fingerprint of a run's data, by which a resumed run knows it again. Moving or copying the data keeps it."""

import hashlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from recipes.datasets.folder import Folder
from recipes.datasets.index.file import Writer
from recipes.datasets.index.parallel import chunks, on_all_cores
from recipes.datasets.index.progress import progress_bar
from recipes.datasets.index.stamps import digest_of
from recipes.datasets.index.store import stored
from recipes.datasets.indexed import token_prefix
from recipes.datasets.media import Media
from recipes.datasets.mixture import source_plans
from recipes.datasets.text.documents import Documents
from recipes.spec.data import Captioned
from recipes.spec.faults import RecipeError
from recipes.spec.plan import Plan

WHOLE_BYTES = 2**31  # of data up to this size, every byte counts
PIECES, PAGE = (
    16,
    4096,
)  # of a file that is larger than its share of that, spread evenly; fewer if they would be smaller
FILES_AT_ONCE = 64

Files = Callable[[], Iterator[str | Path]]


def fingerprint(plan: Plan[Any, Any], afresh: bool = True) -> str | None:
    """A hash of the size and content of the files that hold the samples, in order. None if they cannot be read.

    They are read only if they have changed. Unless `afresh`, a rank takes the launch's word that they have not.
    """
    if len(plan.data.sources) != 1:
        parts = [fingerprint(each, afresh) or "" for each in source_plans(plan)]
        return "".join(parts) if parts and all(parts) else None
    try:
        files, state = _files(plan)
        return stored(
            "fingerprint",
            (plan.data.path, WHOLE_BYTES),
            state,
            partial(_write, files),
            lambda index: index.facts["files"] == digest_of(files()),
            trusts_run=not afresh,
        ).facts["fingerprint"]
    except (OSError, RecipeError):
        return None


def _write(files: Files, writer: Writer) -> dict[str, Any]:
    try:
        return _taken(files)
    except OSError:  # of the data, and not of the index
        return {"files": None, "fingerprint": None}


def _taken(files: Files) -> dict[str, Any]:
    state, count, total, digest = digest_of(files()), 0, 0, hashlib.blake2b(digest_size=16)
    for path in filter(os.path.isfile, files()):
        count, total = count + 1, total + os.path.getsize(path)
    share = total if total <= WHOLE_BYTES else max(WHOLE_BYTES // count, 2)
    with progress_bar("taking the fingerprint of --data", count, "files") as progress:
        parts = chunks(filter(os.path.isfile, files()), FILES_AT_ONCE)
        for digests in on_all_cores(lambda paths: [_of_file(path, share) for path in paths], parts):
            digest.update(b"".join(digests))
            progress.update(len(digests))
    return {"files": state, "fingerprint": digest.hexdigest() if count else None}


def _of_file(path: str | Path, share: int) -> bytes:
    digest = hashlib.blake2b((size := os.path.getsize(path)).to_bytes(8), digest_size=16)
    pieces = min(max(share // PAGE, 2), PIECES)
    with open(path, "rb", buffering=0) as file:
        if size <= share:
            while block := file.read(2**20):
                digest.update(block)
        else:
            for piece in range(pieces):
                start = (size - share // pieces) * piece // (pieces - 1)
                digest.update(os.pread(file.fileno(), share // pieces, start))
    return digest.digest()


def _files(plan: Plan[Any, Any]) -> tuple[Files, object]:
    """The files, and what changes whenever they are others."""
    others: list[Path] = []
    if isinstance(plan.data, Captioned):
        records, others = (media := Media(plan)).source, list(media.references.files())
    elif prefix := token_prefix(plan.data.location):
        return lambda: iter([f"{prefix}.bin"]), digest_of([f"{prefix}.bin"])
    else:
        records = Documents(plan.data).records
    named = records.named_files if isinstance(records, Folder) else tuple
    return lambda: chain(records.all_files(), named(), others), (records.state, plan.settings.get("control_data"))

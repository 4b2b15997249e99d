"""A fingerprint of a run's data, by which a resumed run knows it again. Moving or copying the data keeps it."""

import hashlib
import os
from pathlib import Path
from typing import Any

from recipes.datasets.folder import Folder
from recipes.datasets.indexed import token_prefix
from recipes.datasets.media import Media
from recipes.datasets.text.documents import Documents
from recipes.spec.data import Captioned
from recipes.spec.faults import RecipeError
from recipes.spec.plan import Plan

WHOLE_BYTES = 2**31  # of data up to this size, every byte counts
PIECES = 16  # of a file that is larger than its share of that, spread evenly


def fingerprint(plan: Plan[Any, Any]) -> str | None:
    """A hash of the size and content of the files that hold the samples, in order. None if they cannot be read."""
    digest = hashlib.blake2b(digest_size=16)
    try:
        files = _files(plan) if plan.data.path else []
        sizes = list(map(os.path.getsize, files))
        is_small = sum(sizes) <= WHOLE_BYTES
        for path, size in zip(files, sizes, strict=True):
            digest.update(size.to_bytes(8))
            with open(path, "rb") as file:
                if is_small or size <= (share := WHOLE_BYTES // len(files)):
                    hashlib.file_digest(file, lambda: digest)
                    continue
                for piece in range(PIECES):
                    digest.update(
                        os.pread(file.fileno(), share // PIECES, (size - share // PIECES) * piece // (PIECES - 1))
                    )
    except (OSError, RecipeError):
        return None
    return digest.hexdigest() if files else None


def _files(plan: Plan[Any, Any]) -> list[Path]:
    if not isinstance(plan.data, Captioned):
        prefix = token_prefix(plan.data.location)
        return [Path(f"{prefix}.bin")] if prefix else list(filter(os.path.isfile, Documents(plan.data).records.files))
    records = Media(plan).records
    named = records.named_files() if isinstance(records, Folder) else []
    return [path for path in (*records.files, *named) if os.path.isfile(path)]

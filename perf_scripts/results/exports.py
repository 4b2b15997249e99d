"""Whether an earlier export can be used again."""

import contextlib
import json
from itertools import chain, count
from pathlib import Path

import recipes
from recipes.datasets.index.stamps import digest_of, files_below
from recipes.files.atomic import write_json
from recipes.stored.checkpoints import Checkpoint
from recipes.stored.exports import Form

VERSION = 1


def export_folder(checkpoint: Checkpoint, form: Form) -> Path:
    """A new folder, or one with an unchanged export of this very checkpoint. Any other keeps its name and its files."""
    usual = form.folder_for(checkpoint)
    folders = chain([usual], (Path(f"{usual}-{number}") for number in count(2)))
    return next(each for each in folders if not each.exists() or _is_export_of(each, checkpoint))


def stamp(folder: Path, checkpoint: Checkpoint) -> None:
    """Note beside a new export the state of its files, and of the checkpoint's."""
    write_json(_stamp_file(folder), _state(folder, checkpoint))


def _is_export_of(folder: Path, checkpoint: Checkpoint) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return json.loads(_stamp_file(folder).read_bytes()) == _state(folder, checkpoint)
    return False


def _stamp_file(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.json")


def _state(folder: Path, checkpoint: Checkpoint) -> dict[str, object]:
    files = {"checkpoint": digest_of(files_below(checkpoint.path)), "export": digest_of(files_below(folder))}
    return {"version": VERSION, "release": recipes.__version__, **files}

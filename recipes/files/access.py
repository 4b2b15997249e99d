"""Who can read and write a file."""

import os
import stat
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

PRIVATE_FOLDER = 0o700


def open_privately(path: str, flags: int) -> int:
    """An `opener` for `open`: only its owner can read a file that this creates."""
    return os.open(path, flags, 0o600)


def is_ours_alone(path: Path) -> bool:
    """Whether this user owns a file or folder, and no one else can write to it. A symbolic link never counts."""
    try:
        status = path.lstat()
    except OSError:
        return False
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def are_public(files: Iterable[str | Path]) -> bool:
    """Whether every user of the machine can reach and read all these files."""
    folders: set[Path] = set()
    for file in map(Path, map(os.path.realpath, files)):
        if not file.exists() or not file.stat().st_mode & stat.S_IROTH:
            return False
        folders.add(file.parent)
    above = chain.from_iterable((folder, *folder.parents) for folder in folders)
    return all(folder.stat().st_mode & stat.S_IXOTH for folder in above)

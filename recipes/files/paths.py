"""Paths as users give them."""

import os
import re
from collections.abc import Iterator
from pathlib import Path


def absolute(path: str | os.PathLike[str]) -> Path:
    """The path from the root, with `~` expanded. Symbolic links are not followed."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def cache_home() -> Path:
    """Where commands keep what they can find out again."""
    return absolute(os.getenv("XDG_CACHE_HOME") or "~/.cache") / "megarecipes"


def is_litter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def visible_files(folder: Path) -> Iterator[Path]:
    """The files below a folder in sorted order, without hidden ones and macOS's archive litter."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        folders[:] = sorted(
            name for name in folders if not is_litter(name) and os.path.realpath(Path(parent, name)) not in seen
        )
        yield from (Path(parent, name) for name in sorted(names) if not is_litter(name))


def is_hub_id(text: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/[\w.-]+", text) is not None

"""Telling whether files have changed, by their names, sizes and times, without reading them."""

import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from recipes.files.paths import is_litter

SHEET, SHEET_MARK = "samples.png", "megarecipes contact sheet"  # its name, and a text in its header
MOST_WATCHED = 200  # files of one sample each
HOLDS_MANY = re.compile(r"\.(tar|tgz|tfrec|parquet|arrow|safetensors|jsonl|csv|tsv)", re.IGNORECASE)
TICK, COARSE_TICK = 0.012, 1.0  # seconds between two times that a file system tells apart


class Stamp(NamedTuple):
    """The state of a folder. A rank looks only at what is `watched`, since there may be millions of files."""

    digest: str  # of every file
    watched: list[str]  # the subfolders, the shards and tables, and the first other files
    watched_digest: str
    suffixes: list[str]


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def folders_below(folder: str | Path) -> Iterator[tuple[str, Iterator[str]]]:
    """Each visible folder, with the names of its files in no order. The folders of runs are passed over."""
    pending, seen = [str(folder)], set()
    while pending:
        seen.add(os.path.realpath(parent := pending.pop()))
        children: list[str] = []
        yield parent, (names := _file_names(parent, children))
        for _ in names:  # the rest of the listing, which may have subfolders
            pass
        pending += sorted((each for each in children if os.path.realpath(each) not in seen), reverse=True)


def files_below(folder: str | Path) -> Iterator[str]:
    """The visible files below a folder, in no order. Unlike a sorted listing, it takes no memory for each."""
    return (os.path.join(parent, name) for parent, names in folders_below(folder) for name in names)


def _file_names(parent: str, children: list[str]) -> Iterator[str]:
    try:
        entries = os.scandir(parent)
    except OSError:
        return
    with entries:
        for entry in entries:
            if is_litter(entry.name):
                continue
            if not (os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()):
                if _may_be_data(entry):
                    yield entry.name
            elif not (os.path.isfile(f"{entry.path}/plan.json") and os.path.isdir(f"{entry.path}/logs")):
                children.append(entry.path)


def _may_be_data(entry: os.DirEntry) -> bool:
    """Not a pipe, whose reading would never end, and not our contact sheet. The check names a broken link."""
    if entry.is_symlink():
        return os.path.isfile(entry.path) or not os.path.exists(entry.path)
    if entry.name == SHEET and entry.is_file() and os.access(entry.path, os.R_OK):
        with open(entry.path, "rb") as file:
            return SHEET_MARK.encode() not in file.read(256)
    return entry.is_file()


def state_of(paths: Iterable[str | Path]) -> int:
    """A number that changes with any of these files. That of two lists is the sum of theirs."""
    total = newest = 0
    for path in paths:
        try:
            status = os.stat(path)
            state = f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            newest = max(newest, status.st_ctime_ns)
        except (OSError, ValueError):
            state = str(path)
        total += int.from_bytes(hashlib.blake2b(state.encode(errors="surrogatepass"), digest_size=12).digest())
    # A second write within the same tick would leave the same time. So what is read next is read after that tick.
    tick = TICK if newest % 10**9 else COARSE_TICK
    if 0 < (left := newest / 1e9 + tick - time.time()) <= tick:
        time.sleep(left)
    return total


def digest_of(paths: Iterable[str | Path]) -> str:
    return f"{state_of(paths):x}"


def take_stamp(folder: Path) -> Stamp:
    watched, suffixes, others = [], set(), 0

    def paths() -> Iterator[str]:
        nonlocal others
        for parent, names in folders_below(folder):
            watched.append(parent)
            for name in names:
                suffixes.add(name[name.rfind(".") :] if "." in name else "")
                yield (path := f"{parent}/{name}")
                if HOLDS_MANY.search(name) or (others := others + 1) <= MOST_WATCHED:
                    watched.append(path)

    return Stamp(digest_of(paths()), watched, digest_of(watched), sorted(set(map(str.lower, suffixes))))

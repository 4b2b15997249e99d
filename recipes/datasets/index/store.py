"""Where indexes are kept: in the user's cache, and in the folder of each run that reads them.

An index can hold a copy of the data's text, so only its owner can read it.
"""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from recipes.datasets.index.file import VERSION, DamagedIndex, Index, Writer
from recipes.datasets.index.progress import say
from recipes.datasets.index.stamps import Stamp, digest_of, take_stamp
from recipes.files.access import PRIVATE_FOLDER, open_privately
from recipes.files.atomic import write_json
from recipes.files.paths import cache_home
from recipes.spec.faults import refusal

IN_A_RUN, STAMPS = "index", "stamps.json"
# The code that decides what an index holds.
CODE = ("datasets/**/*.py", "files/*.py", "models/*.py", "models/*/__init__.py", "reading/*.py")
UNUSED_DAYS = 30
# A larger index is verified as it is read.
VERIFIED_BY_A_CHECK, VERIFIED_BY_A_RANK = 2**32, 2**20

Build = Callable[[Writer], dict[str, Any]]  # writes the columns and blobs, and returns the facts


class NoRoom(Exception):
    pass


@dataclass
class Used:
    indexes: set[Path] = field(default_factory=set)
    stamps: dict[str, Stamp] = field(default_factory=dict)


_run: Path | None = None  # the copies of the run that this process is a rank of
_used: Used | None = None


def cache_folder() -> Path:
    return cache_home() / "index"


def use_run_folder(folder: Path) -> None:
    """From now on, map the copies in this run's folder, and build there whatever it lacks."""
    global _run
    _run = folder / IN_A_RUN


def stored(
    kind: str,
    subject: object,
    state: object,
    build: Build,
    is_current: Callable[[Index], bool] = lambda index: True,
    trusts_run: bool = True,
    needs: int = 0,
) -> Index:
    """The index of this `subject` in this `state`, which both count by their repr. It is built if there is none.

    One of a newer state replaces it in the cache. `is_current` is for what only the index knows that it depends on;
    it is not asked about a run's own copy, if that is trusted. Raises NoRoom if it `needs` over a third of the disk.
    """
    name = f"{kind}-{_hashed(subject)}-{_hashed((state, _code()))}.index"
    home = _writable(*filter(None, [_run]), cache_folder())
    own_test = (lambda index: True) if home == _run and trusts_run else is_current
    index = _opened(home / name, own_test)
    if not index:
        with _locked(home / f".{name.rpartition('-')[0]}.lock") as is_alone:
            index = _opened(home / name, own_test) or _from_cache(home / name, is_current)
            if not index and home != _run:
                _tidy(home / name, is_alone)
            index = index or _built(home / name, build, needs)
    if _used is not None:
        _used.indexes.add(index.path)
    return index


def stamp_of(folder: Path) -> Stamp:
    """The state of a folder. A rank takes the launch's word for it, if nothing that is watched has changed."""
    stamp = _stamp_of_the_launch(folder) or take_stamp(folder)
    if _used is not None:
        _used.stamps[str(folder)] = stamp
    return stamp


@contextlib.contextmanager
def copied_to(run: Path) -> Iterator[None]:
    """Give a run a copy of each index that the block opens."""
    global _used
    used = _used = Used()
    try:
        yield
    finally:
        _used = None
    if used.indexes or used.stamps:
        (run / IN_A_RUN).mkdir(PRIVATE_FOLDER, exist_ok=True)
        write_json(run / IN_A_RUN / STAMPS, {"version": VERSION, "stamps": used.stamps})
    for path in used.indexes:
        with contextlib.suppress(FileNotFoundError):  # another command has replaced it, and the ranks will do so too
            _copy(path, run / IN_A_RUN / path.name)


def _stamp_of_the_launch(folder: Path) -> Stamp | None:
    if _run:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            stamp = Stamp(*json.loads((_run / STAMPS).read_bytes())["stamps"][str(folder)])
            return stamp if digest_of(stamp.watched) == stamp.watched_digest else None
    return None


def _opened(path: Path, is_current: Callable[[Index], bool]) -> Index | None:
    try:
        index = Index(path)
        if index.size <= (VERIFIED_BY_A_RANK if path.parent == _run else VERIFIED_BY_A_CHECK):
            index.verify()
        if not is_current(index):
            return None
    except (OSError, DamagedIndex):
        return None
    if path.parent != _run:
        with contextlib.suppress(OSError):
            os.utime(path)  # so that it is not taken for unused
    return index


def _from_cache(path: Path, is_current: Callable[[Index], bool]) -> Index | None:
    """The cache's index, for a run that was given no copy. The other ranks then find it at `path`."""
    if path.parent == cache_folder() or not (index := _opened(cache_folder() / path.name, is_current)):
        return None
    with contextlib.suppress(OSError):
        _copy(index.path, path)
    return index


def _built(path: Path, build: Build, needs: int) -> Index:
    if needs > shutil.disk_usage(path.parent).free / 3:  # it is there twice while it is written
        raise NoRoom(f"a copy of {needs / 1e9:,.1f} GB would take over a third of the room in {path.parent}")
    try:
        with _drafted(path) as draft, open(draft, "w+b", opener=open_privately) as file:
            with contextlib.closing(Writer(file, path.parent)) as writer:
                writer.finish(build(writer))
            index = Index(draft)
    except OSError as error:
        fix = "make room there" + ("" if path.parent == _run else ", or point XDG_CACHE_HOME at another disk")
        raise refusal("data", f"cannot write the index of --data in {path.parent}: {error}", fix) from None
    index.path = path
    if path.parent == _run:
        with contextlib.suppress(OSError):  # for the next run on data that only the cluster has
            cache_folder().mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
            os.link(path, cache_folder() / path.name)
    return index


def _tidy(new: Path, is_alone: bool) -> None:
    """Remove what `new` replaces, what a killed build of it left, and whatever has not been used for long."""
    subject = new.name.rpartition("-")[0]
    outdated = (f"{subject}-", f".{subject}-") if is_alone else f"{subject}-"
    for path in new.parent.iterdir():
        with contextlib.suppress(OSError):
            if path.name.startswith(outdated) or path.stat().st_mtime < time.time() - UNUSED_DAYS * 86400:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _copy(source: Path, target: Path) -> None:
    """Link to the file, or on another disk to an earlier run's copy of it. Only the first run there copies it."""
    earlier = (each for each in target.parents[2].glob(f"*/{IN_A_RUN}/{target.name}") if _is_copy(each, source))
    with _drafted(target) as draft:
        for found in (iter([source]), earlier):
            with contextlib.suppress(OSError, StopIteration):
                return os.link(next(found), draft)
        with open(source, "rb") as original, open(draft, "wb", opener=open_privately) as copy:
            shutil.copyfileobj(original, copy)


def _is_copy(path: Path, source: Path) -> bool:
    return _opened(path, lambda index: index.digest == Index(source).digest) is not None


@contextlib.contextmanager
def _drafted(path: Path) -> Iterator[Path]:
    """Like `atomic.drafted`, but for writers on several nodes, and with no wait for the disk: there are checksums."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """One process at a time, where the file system has locks. A lock ends with its holder."""
    from filelock import FileLock, Timeout

    lock = FileLock(path, fallback_to_soft=False)  # a soft lock would outlive a node that is lost
    with contextlib.suppress(OSError, NotImplementedError):
        try:
            lock.acquire(blocking=False)
        except Timeout:
            say("waiting for another process that is indexing the same data")
            lock.acquire()
    try:
        yield lock.is_locked
    finally:
        lock.release()


def _writable(*folders: Path) -> Path:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                folder.chmod(PRIVATE_FOLDER)
                return folder
    return Path(_temporary(folders[-1]).name)


@cache
def _temporary(instead_of: Path) -> tempfile.TemporaryDirectory:
    say(f"cannot write to {instead_of}, so the index of --data is not kept; XDG_CACHE_HOME moves that folder")
    return tempfile.TemporaryDirectory()


@cache
def _code() -> str:
    root = Path(__file__).parents[2]
    sources = (path.read_bytes() for pattern in CODE for path in sorted(root.glob(pattern)))
    return hashlib.blake2b(b"".join(sources)).hexdigest()


def _hashed(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=10).hexdigest()

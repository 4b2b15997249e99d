"""Writing so that a reader finds all of a file, or what was there before."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from recipes.files.access import open_privately


@contextlib.contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Gives a path at which to make a file or a folder. That takes the name `path` if the block ends without error."""
    draft = path.with_name(f".{path.name[:50]}.{os.getpid()}.tmp")
    try:
        yield draft
        _publish(draft, path)
    finally:
        if os.path.isdir(draft):
            shutil.rmtree(draft, ignore_errors=True)
        elif os.path.exists(draft):
            draft.unlink()


def write_bytes(path: Path, content: bytes, private: bool = False) -> None:
    with drafted(path) as draft, open(draft, "wb", opener=open_privately if private else None) as file:
        file.write(content)


def write_json(path: Path, content: object) -> None:
    write_bytes(path, json.dumps(content, indent=2).encode() + b"\n")


def write_once(path: Path, content: Callable[[], bytes], wait: bool = True) -> None:
    """Make the file unless it exists. If another process is making it, wait for that, or else return at once.

    The lock ends with its process, so the draft of one that was killed is simply taken over.
    """
    if path.exists():
        return
    draft = path.with_name(f".{path.name}.draft")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return
        except OSError as error:  # without locks, two jobs write the same bytes to the same places
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        if path.exists():
            draft.unlink(missing_ok=True)  # if it is there, this process has just made it
            return
        file.write(content())
        file.truncate()
        with contextlib.suppress(FileNotFoundError):
            _publish(draft, path)


def _publish(draft: Path, path: Path) -> None:
    """Rename the draft, once its bytes are on the disk."""
    _sync(draft)
    draft.replace(path)
    _sync(path.parent)


def _sync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise

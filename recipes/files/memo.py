"""What was last read of a user's files, for a search that tries many plans on the same ones.

Resolving a plan reads files only through here, into plain values, so that another machine can do the reading.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
_latest: dict[Hashable, Any] = {}
_recalls = ContextVar("recalls", default=False)


def remembered(key: Hashable, read: Callable[[], T]) -> T:
    """What `read` returns. Under `from_memory`, what it last returned for this key, if it has been called."""
    if not (_recalls.get() and key in _latest):
        _latest[key] = read()
    return _latest[key]


@contextlib.contextmanager
def from_memory() -> Iterator[None]:
    token = _recalls.set(True)
    try:
        yield
    finally:
        _recalls.reset(token)


def memory() -> dict[Hashable, Any]:
    return dict(_latest)


def recall(read_elsewhere: Mapping[Hashable, Any]) -> None:
    """Remember what another machine read, and nothing of this one's files."""
    _latest.clear()
    _latest.update(read_elsewhere)

"""Every change to, and private reach into, torch, Megatron, NeMo and their libraries, by upstream project.

Each public function or class here says what it works around. The test of its name in `tests/upstream` shows the
upstream fault, and so fails once an upgrade has made the workaround needless.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from unittest import mock

Changes = Iterator[tuple[object, str, object]]  # an object, the name of an attribute, and its new value


class Patch:
    """Decorates a function that yields changes. They hold from `apply` to `undo`, or within a `with` block."""

    def __init__(self, changes: Callable[[], Changes]) -> None:
        self._changes, self._applied = changes, ExitStack()

    def apply(self) -> None:
        for owner, name, value in self._changes():
            self._applied.enter_context(mock.patch.object(owner, name, value, create=True))

    def undo(self, *error: object) -> None:
        self._applied.close()

    __enter__, __exit__ = apply, undo

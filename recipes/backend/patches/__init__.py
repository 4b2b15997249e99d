"""Every change to, and private reach into, torch, Megatron, NeMo and their libraries, by upstream project.

Each public function or class here says what it works around. The test of its name in `tests/upstream`, or in
`tests/gpu/test_upstream.py`, shows the upstream fault. So it fails once an upgrade has made the workaround needless.
"""

import sys
from abc import ABCMeta
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import ModuleType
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


def replacing(replacement: Callable[[object], object]) -> Changes:
    """Replace each value that the loaded modules of Megatron and NeMo hold with what `replacement` returns for it.

    They hold values under their own names, as attributes of their classes, and as the defaults of constructors.
    """
    for module in loaded_modules():
        classes = [each for each in vars(module).values() if type(each) in (type, ABCMeta)]
        for owner in (module, *(each for each in classes if each.__module__ == module.__name__)):
            for name, value in list(vars(owner).items()):
                defaults = (name == "__init__" and getattr(value, "__defaults__", None)) or ()
                if (new := replacement(value)) is not value:
                    yield owner, name, new
                elif any(replacement(each) is not each for each in defaults):
                    yield value, "__defaults__", tuple(map(replacement, defaults))


def loaded_modules() -> list[ModuleType]:
    return [each for name, each in list(sys.modules.items()) if each and name.startswith(("megatron.core.", "nemo."))]

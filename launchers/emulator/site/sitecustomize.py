"""Python runs this as it starts on the emulated machine. It adds the emulator's Python half once torch is imported."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class AfterTorch:
    def find_spec(self, name: str, *unused: Any) -> ModuleSpec | None:
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec: Any = find_spec(name)
        sys.meta_path.insert(0, self)  # a search does not always lead to an import
        import_torch = spec.loader.exec_module

        def exec_module(torch: ModuleType) -> None:
            import_torch(torch)
            import_module("launchers.emulator.inside").install()

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, AfterTorch())

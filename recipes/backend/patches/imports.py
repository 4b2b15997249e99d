"""Packages whose `__init__` imports or does far more than training needs."""

import ast
import logging
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.metadata import version
from importlib.util import find_spec, resolve_name
from types import ModuleType
from typing import Any

from recipes.backend.patches import Changes, Patch

# Each `__init__` gathers names from its modules, and does nothing else that training needs.
CATALOGUES = (
    "diffusers.models.autoencoders",
    "diffusers.models.transformers",
    "diffusers.models.unets",
    "modelopt.torch",
    "modelopt.torch.opt",
    "nemo.collections.common",
    "nemo.collections.common.parts",
    "nemo.collections.common.tokenizers",
    "nemo.collections.llm",
    "nemo.collections.llm.gpt.data",
    "nemo.collections.llm.gpt.model",
    "nemo.collections.llm.peft",
    "nemo.collections.llm.recipes",
    "nemo.collections.vlm",
    "nemo_run",
    "torchmetrics",
    "torchmetrics.utilities",
)
# What Lightning, and the package's own modules, take from an `__init__` that defines it.
OWN_NAMES = {"torchmetrics": {"_logger": logging.getLogger("torchmetrics"), "__version__": version("torchmetrics")}}


@Patch
def import_on_demand() -> Changes:
    """NeMo imports every model that it has, and Lightning every metric. With this, each waits for its first use."""
    yield sys, "meta_path", [_Finder(_Loader, CATALOGUES), *sys.meta_path]


@Patch
def no_kernel_downloads() -> Changes:
    """On some processors, importing bitsandbytes asks the Hub for a compiled kernel, to run it."""
    yield sys, "meta_path", [_Finder(_WithoutKernels, ["bitsandbytes.backends.cpu.ops"]), *sys.meta_path]


@Patch
def no_cuda_on_import() -> Changes:
    """Importing bitsandbytes starts CUDA, for a figure that only its diagnostics use. No rank could then be forked."""
    yield sys, "meta_path", [_Finder(_WithoutCapabilities, ["bitsandbytes.cuda_specs"]), *sys.meta_path]


class _WithoutCapabilities(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["get_compute_capabilities"] = lambda: [None]


class _WithoutKernels(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        logging.getLogger(self.name).setLevel(logging.ERROR)  # it would warn that it has none
        kernels, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
        try:
            super().exec_module(module)
        finally:
            del sys.modules["kernels"]
            sys.modules.update({"kernels": kernels} if kernels else {})


class _Finder(MetaPathFinder):
    def __init__(self, loader: type[SourceFileLoader], names: Sequence[str]) -> None:
        self.loader, self.names = loader, names

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self.names and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = self.loader(name, spec.origin)
            return spec
        return None


class _Loader(SourceFileLoader):
    def exec_module(self, package: ModuleType) -> None:
        """Leave `__init__` unrun until a name is asked for that it does not merely import."""
        origins = {
            alias.asname or alias.name: (resolve_name("." * line.level + (line.module or ""), self.name), alias.name)
            for line in ast.parse(self.get_data(self.path)).body
            if isinstance(line, ast.ImportFrom)
            for alias in line.names
        }

        run_init = super().exec_module

        class Catalogue(ModuleType):
            def __getattr__(self, name: str) -> Any:
                module, original = origins.get(name, (package.__name__, name))
                if module != package.__name__:
                    vars(package)[name] = getattr(__import__(module, fromlist=[original]), original)
                elif name.startswith("__") and name not in ("__all__", "__version__"):
                    raise AttributeError(name)  # inspect, pickle and warnings probe every module
                elif find_spec(f"{module}.{name}"):
                    return import_module(f"{module}.{name}")
                else:
                    package.__class__ = ModuleType
                    run_init(package)
                return getattr(package, name)

            def __setattr__(self, name: str, value: Any) -> None:
                # Importing the module `nemo_run.run` must not hide the function `nemo_run.run`.
                if not (isinstance(value, ModuleType) and name in origins):
                    super().__setattr__(name, value)

        vars(package).update(OWN_NAMES.get(self.name, {}))
        package.__class__ = Catalogue

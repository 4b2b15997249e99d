"""Imported once by the fork server, so that every test's ranks start with NeMo loaded."""

import gc
import importlib.metadata
import pkgutil
import sys

from recipes.backend import models, stack

gc.disable()
stack.load(cpu=True)
stack.choose_layers("torch")
importlib.import_module("recipes.backend.train")
for adapter in pkgutil.iter_modules(models.__path__):
    importlib.import_module(f"{models.__name__}.{adapter.name}")
# Many tests use these, and each would import them anew.
for name in ("torch._inductor.compile_fx", "PIL.Image"):
    importlib.import_module(name)
sys.modules["PIL.Image"].init()
# Each Trainer would read the entry points of all installed packages, twice.
registry = importlib.import_module("lightning.fabric.utilities.registry")
registry.entry_points = importlib.metadata.entry_points().select
gc.freeze()  # Megatron collects garbage as it sets up, and would walk all of the above each time
gc.set_threshold(50_000)
gc.enable()

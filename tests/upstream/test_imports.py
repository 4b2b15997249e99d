import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

from recipes.backend.patches.imports import CATALOGUES
from tests.helpers import run
from tests.upstream.helpers import in_ranks, train


@in_ranks()
def test_import_on_demand():
    """The real `__init__`s import much more, and mean by each name what was found without them."""
    train("neva")
    unused = {"leptonai", "nemo.collections.llm.gpt.model.hyena", "torchmetrics.functional"}
    assert not unused & sys.modules.keys()
    from nemo_run.run import api

    assert import_module("nemo_run").run is api.run
    for package in map(import_module, CATALOGUES):
        found = {name: value for name, value in vars(package).items() if not name.startswith("__")}
        with pytest.raises(AttributeError, match="no_such_name"):
            package.no_such_name  # noqa: B018
        assert [name for name, value in found.items() if getattr(package, name) is not value] == []
    assert unused <= sys.modules.keys() and import_module("nemo.collections.llm").llama3_8b.pretrain_recipe


ASKS = """
import sys, types
sys.modules["kernels"] = types.SimpleNamespace(get_kernel=lambda name, **more: print(name))
import torch
if sys.argv[1:]:
    from recipes.backend.patches.imports import no_kernel_downloads
    no_kernel_downloads.apply()
import bitsandbytes.backends.cpu.ops as ops
print(ops.has_avx512bf16())
"""


def test_no_kernel_downloads():
    """Only a processor with AVX-512 for bf16 shows the fault, so the library's source is searched on others."""
    *asked, shows = run(sys.executable, "-c", ASKS).stdout.split()
    source = Path(find_spec("bitsandbytes").origin).with_name("backends") / "cpu" / "ops.py"
    assert asked if shows == "True" else "get_kernel(" in source.read_text()
    assert run(sys.executable, "-c", ASKS, "patched").stdout.split() == [shows]

import sys
from importlib import import_module

import pytest

from recipes.backend.patches.imports import CATALOGUES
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

import os
import sys
from importlib import import_module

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


@in_ranks()
def test_transformers_without_sklearn():
    from importlib import reload

    from transformers.generation import candidate_generator

    from recipes.backend.patches.imports import transformers_without_sklearn

    assert "sklearn" not in sys.modules
    transformers_without_sklearn.undo()
    reload(candidate_generator)
    assert "sklearn" in sys.modules


def test_diffusers_without_torchao(tmp_path):
    """This stands for torchao 0.16, which no longer has the classes that diffusers looks for."""
    for name, text in {
        "torchao/__init__.py": "",
        "torchao/quantization/__init__.py": "quantize_ = None",
        "torchao/quantization/quant_primitives.py": "MappingType = None",
        "torchao-0.16.0.dist-info/METADATA": "Name: torchao\nVersion: 0.16.0",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    program = """
from recipes.backend.patches.imports import diffusers_without_torchao
import pytest
with pytest.raises(NameError, match="logger"):
    import diffusers.quantizers.torchao
diffusers_without_torchao.apply()
import diffusers.quantizers.torchao
"""
    outcome = run(sys.executable, "-c", program, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert outcome.status == 0, outcome.stderr

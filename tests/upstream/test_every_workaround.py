import ast

import pytest

from tests.helpers import ROOT

PATCHES = ROOT / "recipes" / "backend" / "patches"
FILES = [
    *sorted(path for path in PATCHES.rglob("*.py") if path.name != "__init__.py"),
    ROOT / "launchers/nemo_run_patches.py",
]


def definitions(path):
    return [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]


@pytest.mark.parametrize("path", FILES, ids=lambda path: "/".join(path.parts[-2:]))
def test_each_workaround_says_why_and_has_its_test(path):
    files = [*(ROOT / "tests/upstream").glob("test_*.py"), ROOT / "tests/gpu/test_upstream.py"]
    tests = {node.name for file in files for node in definitions(file)}
    tested = {name.removeprefix("test_").replace("_", "") for name in tests}
    public = [node for node in definitions(path) if not node.name.startswith("_")]
    assert public and [node.name for node in public if not ast.get_docstring(node)] == []
    assert [node.name for node in public if node.name.lower().replace("_", "") not in tested] == []

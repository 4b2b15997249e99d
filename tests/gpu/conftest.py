from pathlib import Path
from textwrap import indent

import pytest

from tests.gpu.runs import PROBE, Runs


@pytest.fixture(scope="package")
def runs(tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("runs"))
    yield runs
    runs.forks.close()


@pytest.fixture
def after(tmp_path):
    """A value for --customize that runs some code on each rank, and then the probe."""

    def customize(code):
        probe = Path(PROBE.partition(":")[0]).read_text()
        own = f"{probe}\ndef change(build):\n{indent(code, '    ')}\n    probe(build)"
        (tmp_path / "own.py").write_text(own)
        return f"{tmp_path}/own.py:change"

    return customize

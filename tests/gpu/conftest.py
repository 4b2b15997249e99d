import pytest

from tests.gpu.runs import Runs


@pytest.fixture(scope="package")
def runs(tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("runs"))
    yield runs
    runs.forks.close()

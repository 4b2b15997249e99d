"""The settings and fixtures that all tests share."""

import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from launchers import machine
from tests.helpers import ROOT, SITE_PYTHON, call, run
from tests.real_data import chooser, write_clips, write_conversations, write_photos, write_text

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A background job of a shell ignores Ctrl-C, and so would every command that the tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# For the processes that tests start. Two share the cores, so more threads would only spin; and small runs spend a
# quarter of their time on fresh pages if malloc hands its memory back.
os.environ["OMP_NUM_THREADS"] = "1"
MALLOC = {"hugetlb": 1, "mmap_threshold": 2**25, "trim_threshold": 2**30, "top_pad": 2**26}
os.environ["GLIBC_TUNABLES"] = ":".join(f"glibc.malloc.{name}={value}" for name, value in MALLOC.items())


def pytest_configure(config):
    """Keep the indexes of the tests' data out of the user's cache. What other tools have downloaded stays in reach."""
    theirs = Path(os.getenv("XDG_CACHE_HOME") or "~/.cache").expanduser()
    ours = tempfile.TemporaryDirectory(prefix="cache-")
    config.add_cleanup(ours.cleanup)
    for path in theirs.glob("*"):
        if path.name != "megarecipes":
            Path(ours.name, path.name).symlink_to(path)
    os.environ["XDG_CACHE_HOME"] = ours.name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep each file's tests in one process, where they share runs; and the cluster's, which watch all processes."""
    for item in items:
        folder = item.path.parent.name
        together = folder == "slurm" or "overlay" in item.fixturenames
        item.add_marker(pytest.mark.xdist_group("slurm" if together else f"{folder}.{item.path.stem}"))


@pytest.fixture(autouse=True)
def no_gpus(monkeypatch):
    """The tests describe CPU ranks, on any machine."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    machine.local_gpus.cache_clear()


@pytest.fixture(scope="session")
def overlay(tmp_path_factory):
    """A real one, for Python 3.12 with the oldest torch."""
    assert SITE_PYTHON.exists(), "run scripts/fetch-site"
    folder = tmp_path_factory.mktemp("site") / "an overlay"
    outcome = call("overlay", folder, "--python", SITE_PYTHON)
    assert outcome.status == 0, outcome.stderr
    yield folder
    shutil.rmtree(folder)  # 2 GB


@pytest.fixture(scope="session")
def added_family(tmp_path_factory):
    """A folder for Python's path, in which the example of a family is installed."""
    home = tmp_path_factory.mktemp("family")
    source = shutil.copytree(ROOT / "examples" / "family", home / "source")
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--target", home / "packages"]
    assert run(sys.executable, "-m", "pip", "install", *options, source).status == 0
    return home / "packages"


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="session")
def clips(tmp_path_factory, photos):
    return write_clips(tmp_path_factory.mktemp("clips"), photos)


@pytest.fixture(scope="session")
def conversations(tmp_path_factory, photos):
    return write_conversations(tmp_path_factory.mktemp("llava"), photos)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="session")
def real_data(photos, clips, conversations, text):
    """The real input of a twin."""
    return chooser(photos, clips, conversations, text)

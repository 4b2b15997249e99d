"""The package, installed outside the checkout; and a family added as the docs describe."""

import os
import re
import shutil
import site
import sys
import venv

import pytest

from tests.helpers import ROOT, run


def succeed(*command, **options):
    outcome = run(*command, **options)
    assert outcome.status == 0, outcome.stderr[-3000:]
    return outcome


@pytest.fixture
def source(tmp_path):
    litter = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=litter)


def as_wheel(source):
    succeed(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", source.parent, source)
    return next(source.parent.glob("*.whl"))


def as_git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--message", "source"]):
        succeed("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


def installed(package, home):
    """The files that a package puts in a new environment, which borrows this one's stack but not its megarecipes."""
    venv.create(home)
    packages = next(home.glob("lib/*/site-packages"))
    (packages / "stack.pth").write_text("\n".join(site.getsitepackages()))
    install = ["-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    succeed(home / "bin/python", *install, "--no-compile", package)
    files = [*packages.rglob("*.py"), *packages.rglob("py.typed"), *packages.glob("*/entry_points.txt")]
    return {path.relative_to(packages): path.read_bytes() for path in files}


def test_a_wheel_and_a_git_url_install_the_same_command_and_it_trains(tmp_path, source):
    home = tmp_path / "venv"
    assert installed(as_git_url(source), tmp_path / "other") == installed(as_wheel(source), home)
    shutil.rmtree(source)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"PATH": os.defpath}
    assert not shutil.which("torchrun", path=f"{home}/bin:{os.defpath}") and list(home.rglob("overlay/pins.txt"))
    where = succeed(home / "bin/python", "-c", "import recipes; print(recipes.__file__)", cwd=home, env=variables)
    assert where.stdout.startswith(str(home))
    flags = ["flux", "--fsdp-double-buffer", "--max-steps", 2, "--json"]
    report = succeed(home / "bin/megarecipes", *flags, cwd=tmp_path, env=variables).json
    assert (report["state"], report["effective"]["fsdp_double_buffer"]) == ("succeeded", True)


def test_the_walk_through_adds_a_family_in_three_new_files(tmp_path, source):
    page = (ROOT / "docs" / "adding-a-family.md").read_text()
    files = re.findall(r"^`([\w/]+\.py)`.*?```python\n(.*?)```", page, re.DOTALL | re.MULTILINE)
    assert len(files) == 3 and not any((source / name).exists() for name, _ in files)
    for name, code in files:
        (source / name).write_text(code)
    (command,) = re.findall(r"^python (perf_scripts/.*)$", page, re.MULTILINE)
    report = succeed(sys.executable, *command.split(), "--json", cwd=source).json
    towers = report["effective"]["towers"]
    assert (report["state"], report["effective"]["pooled_fraction"]) == ("succeeded", 1.0)
    assert towers["language"]["recomputed_blocks"] == towers["language"]["blocks"] == 4
    listed = succeed(sys.executable, "-m", "perf_scripts", "list", "--json", cwd=source).json["presets"]
    assert {"family": "mistral", "model": "mistral-7b", "parameters": 7_248_023_552, "twin": "tiny"} in listed

"""A launch is refused where its job could not build its kernels."""

import shutil
import sysconfig

import pytest

from recipes.checks.toolchain import toolchain_faults
from tests.helpers import call, dry_run, recipe_of


@pytest.fixture
def driver(tmp_path, monkeypatch):
    (tmp_path / "libcuda.so.1").touch()
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    return tmp_path / "libcuda.so.1"


def said(**options):
    return [fault.message.partition(",")[0] for fault in toolchain_faults(recipe_of("llm", gpu="h100", **options))]


def test_each_flag_that_builds_names_the_compiler_and_no_compile_needs_none(driver, monkeypatch):
    assert said(nccl_ub=True) == []
    monkeypatch.setenv("CC", "no-such-cc")
    assert said(nccl_ub=True) == ["--compile needs a C compiler", "--nccl-ub needs a C compiler"]
    assert (said(precision="fp8"), said(compile=False)) == (["--kernels te needs a C compiler"], [])


def test_a_driver_that_triton_cannot_find_is_named(driver):
    driver.unlink()
    assert said() == ["--compile needs libcuda.so.1 where Triton looks for it"]


def test_a_python_without_headers_is_not_submitted(tmp_path, monkeypatch):
    flags = ["flux", "--launcher", "slurm", "--write-only", "--log-dir", tmp_path / "runs", "--json"]
    assert call(*flags).status == 0
    shutil.rmtree(tmp_path / "runs")
    usual = sysconfig.get_path
    monkeypatch.setattr(
        sysconfig, "get_path", lambda name, *more: tmp_path if name == "include" else usual(name, *more)
    )
    assert call(*flags).rules == ["compiler"] and not (tmp_path / "runs").exists()
    assert call(*flags, "--no-compile").status == 0


def test_under_apptainer_triton_is_told_where_the_driver_is():
    line, variable = "flux -i image.sif --container", " TRITON_LIBCUDA_PATH=/.singularity.d/libs "
    assert [variable in dry_run(line, each).json["sbatch"] for each in ("apptainer", "pyxis")] == [True, False]
    assert "TRITON_LIBCUDA_PATH=/own " in dry_run(line, "apptainer", "--env", "TRITON_LIBCUDA_PATH=/own").json["sbatch"]

"""Every family with default flags, compiled. The main job goes through the command line."""

import json
import sys
from pathlib import Path

import pytest

from launchers import RunFolder
from tests.gpu.runs import CARDS, PROBE, Run, gpu_variables
from tests.helpers import call, run, script


def launched(home, family, *flags, num_gpus=1):
    variables = gpu_variables(home, num_gpus=num_gpus)
    outcome = run(*script(family, "--model", "tiny", *flags, "--log-dir", home / "runs", "--json"), env=variables)
    assert outcome.status == 0, outcome.stderr
    return outcome, Run(RunFolder(Path(outcome.json["run_dir"])))


@pytest.fixture(scope="module")
def main_job(tmp_path_factory, photos):
    flags = ["--fsdp-double-buffer", "--data", photos, "--max-steps", 4, "--customize", PROBE]
    return launched(tmp_path_factory.mktemp("main"), "flux", *flags, num_gpus=2)


def test_the_main_job_trains_compiled(main_job):
    _, job = main_job
    live = job.effective
    assert (live["backend"], live["compiled_fraction"], live["fsdp"]) == ("nccl", 1, True)
    assert CARDS or (live["ranks"], live["fsdp_double_buffer"], live["pooled_fraction"]) == (2, True, 1)
    job.assert_steady()


@pytest.mark.parametrize("family", ["llm", "neva", "llama4", "vlm", "diffusion"])
def test_a_family_trains_compiled(runs, real_data, family):
    """The tiny models compute in fp32, in which experts do not compile. The full ones compute in bf16."""
    options = {"precision": "bf16"} if family == "llama4" else {}
    job = runs.train(family, data=real_data(family), max_steps=6, loader_processes=None, **options)
    assert (job.effective["compiled_fraction"], job.effective["transformer_engine"]) == (1, False)
    blocks = sum(tower["blocks"] for tower in job.effective["towers"].values())
    # Blocks share graphs. The loss has two, and torch compiles Llama 4's vision block apart for a single tile.
    assert job.ranks[0][0]["counts"]["graphs"] < blocks + 2 + (family == "llama4")
    job.assert_steady()


@pytest.mark.skipif(bool(CARDS), reason="this is about the emulated GPU")
def test_nothing_emulated_passes_for_measured(main_job):
    outcome, job = main_job
    folder = job.folder.path
    assert "on an emulated GPU, which measures no loss or time" in outcome.stderr
    assert "loss 0" not in outcome.stderr and "measured on" not in outcome.stderr
    assert [file.name for file in (folder / "compiled").iterdir()] == ["emulated-stage-0.bin"]
    reported = call("report", folder, "--format", "csv").stdout
    assert "emulated" in reported and "0.005" not in reported
    for refused in (call("export", folder), call("flux", "--resume", folder, "--dry-run")):
        assert refused.status == 2 and "its weights mean nothing" in refused.stderr


def test_the_doctor_compiles_and_runs_a_kernel(tmp_path):
    variables, doctor = gpu_variables(tmp_path), [sys.executable, "-m", "perf_scripts", "doctor", "--json"]
    assert run(*doctor, env=variables).json["kernel"] == "compiled and ran"
    (tmp_path / "cc").write_text("#!/bin/sh\necho 'cuda_utils.c:1: fatal error: stdlib.h: No such file' >&2; exit 1\n")
    (tmp_path / "cc").chmod(0o755)
    broken = run(*doctor, env=variables | {"CC": str(tmp_path / "cc")})
    assert broken.rules == ["compiler"] and "fatal error: stdlib.h" in json.dumps(broken.json["faults"])

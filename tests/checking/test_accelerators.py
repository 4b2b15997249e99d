"""What needs a device is checked against stand-ins for its maker's tools, which print what the real ones do."""

import os
import sys

import pytest

from launchers import RunFolder, machine
from tests.helpers import ROOT, call, dry_run, recipe_of, run

ROCM = "\n".join(
    ["", "device,Unique ID,VRAM Total Memory (B),VRAM Total Used Memory (B),Card Series,Card Model"]
    + [f"card{n},0x{n}bc,206141652992,298647552,AMD Instinct MI300X,0x74a1" for n in range(4)]
)
GAUDI = "\n".join(f"{module}, 01P0-HL2080A0-{module}, HL-225, 98304" for module in (2, 6, 3, 7))


@pytest.fixture
def tool(tmp_path, monkeypatch):
    def install(name, code):
        (tmp_path / name).write_text(f"#!{sys.executable}\n{code}\n")
        (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    yield install
    machine.local_gpus.cache_clear()


@pytest.mark.parametrize(
    ("name", "listing", "variables", "found"),
    [
        ("rocm-smi", ROCM, {}, ("mi300x", 4, 206.1)),
        ("rocm-smi", ROCM, {"ROCR_VISIBLE_DEVICES": "3,GPU-1bc", "HIP_VISIBLE_DEVICES": "1,2"}, ("mi300x", 1, 206.1)),
        ("rocm-smi", ROCM, {"CUDA_VISIBLE_DEVICES": "0,1"}, ("mi300x", 2, 206.1)),
        ("rocm-smi", ROCM, {"HIP_VISIBLE_DEVICES": "0", "CUDA_VISIBLE_DEVICES": "0,1"}, ("mi300x", 1, 206.1)),
        ("hl-smi", GAUDI, {}, ("gaudi2", 4, 103.1)),
        ("hl-smi", GAUDI, {"HABANA_VISIBLE_MODULES": "6,7"}, ("gaudi2", 2, 103.1)),
    ],
)
def test_other_makers_devices_are_found(tool, monkeypatch, name, listing, variables, found):
    tool(name, f"print({listing!r})")
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    hardware = dry_run("llm --model tiny").json["plan"]["hardware"]
    assert (hardware["gpu"], hardware["num_gpus"], hardware["gpu_memory_gb"]) == found


@pytest.mark.parametrize(
    ("name", "listing", "reason", "backend"),
    [("rocm-smi", ROCM, "needs a ROCm build of torch", "nccl"), ("hl-smi", GAUDI, "no HPU device", "hccl")],
)
def test_what_the_stack_cannot_run_is_refused(tool, tmp_path, name, listing, reason, backend):
    tool(name, f"print({listing!r})")
    outcome = call("llm", "--model", "tiny", "--json", "--log-dir", tmp_path / "runs")
    assert (outcome.status, outcome.rules) == (2, ["other-vendor"]) and reason in outcome.stderr
    assert not (tmp_path / "runs").exists() and f"the {backend} back end" in call("doctor").stdout


def test_a_rocm_build_of_torch_is_accepted(tmp_path, monkeypatch):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("cuda: Optional[str] = None\nhip: Optional[str] = '6.4.43482'\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    assert machine.build_faults(recipe_of("llm", gpu="mi300x")) == []


def test_a_job_gets_its_makers_variables_and_not_cudas():
    script = dry_run("llm --model llama3-70b --gpu mi300x --tp 4 --launcher slurm").json["sbatch"]
    assert "HSA_NO_SCRATCH_RECLAIM" in script and "CUDA_DEVICE_MAX_CONNECTIONS" not in script


def test_a_missing_nsys_or_compiler_is_a_fault_before_launch(tool, tmp_path, monkeypatch):
    tool("nvidia-smi", "print('0, GPU-0abc, NVIDIA H100 80GB HBM3, 81559')")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert call("llm", "--model", "tiny", "--nsys", "--json", "--log-dir", tmp_path / "runs").rules == [
        "compiler",
        "nsys",
    ]


def test_a_profiled_rank_starts_again_under_the_golden_nsys_command(tool, tmp_path):
    tool("nsys", "import sys; print('nsys', *sys.argv[1:])")
    recipe = recipe_of("llm", "llama3-8b", nsys=True, profile_ranks="0,4-5")
    folder = RunFolder.create(recipe, tmp_path / "100%")
    variables = os.environ | {"RANK": "5", "TORCHELASTIC_RUN_ID": "1", "PYTHONPATH": str(ROOT)}
    assert run(sys.executable, "-m", "launchers.worker", ".", cwd=folder.path, env=variables).status == 0
    command = folder.log(5).read_text().splitlines(True)[-1].replace(sys.executable, "python")
    plain = command.replace(str(tmp_path), "RUNS").replace(folder.path.name, "RUN")
    assert plain == (ROOT / "tests/fixtures/nsys.txt").read_text()
    assert [rank for rank in range(8) if recipe.records.profiles(rank)] == [0, 4, 5]

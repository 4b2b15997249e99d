"""Batch scripts, against golden files. To accept a change, set MEGARECIPES_UPDATE_GOLDEN=1 and read the diff."""

import os
import re

import pytest

from launchers.settings import Launch
from launchers.slurm.cluster import Cluster, minutes
from recipes.spec.options import as_typed, options_of
from tests.helpers import OVERLAY, ROOT, call, dry_run

BARE = "--python /opt/venv/bin/python"
SITES = {
    "flux-bare-metal": f"flux --fsdp-double-buffer --launcher slurm --account A --partition P {BARE}",
    "flux-cpu-ranks": f"flux --gpu cpu --gpus-per-node 1 --launcher slurm {BARE}",
    "neva-apptainer": "neva --no-fsdp --container apptainer -i /images/gpu.sif --mounts /scratch "
    "--gpu-request gpus-per-node",
    "llama4-gb200-pyxis": "llama4 -g gb200 -i registry#gpu:1 -cm /a:/b,/c --mpi pmix --cpu-bind ldoms -t 2:00:00 -vb",
    "vlm-no-gres": f"vlm --gpu-request none --qos high --constraint ib&fast --reservation r1 --cpus-per-task 12 {BARE}",
    "diffusion-through-ssh": "diffusion --host me@login --data /data -i a.sqsh --sbatch mem=0;dependency=afterok:7",
    "llm-sharp-user-buffers": f"llm --model llama3-70b --sharp --nccl-ub -a A --env NCCL_DEBUG=INFO -nh /nemo {BARE}",
}


@pytest.mark.parametrize("site", SITES)
def test_the_script_is_the_golden_one(site):
    outcome, golden = dry_run(SITES[site]), ROOT / "tests" / "fixtures" / "sbatch" / f"{site}.sh"
    assert outcome.json["faults"] == []
    if os.getenv("MEGARECIPES_UPDATE_GOLDEN"):
        golden.write_text(outcome.json["sbatch"])
    assert outcome.json["sbatch"] == golden.read_text() and golden.read_text() in outcome.stderr


@pytest.mark.parametrize(
    ("arguments", "rule", "detail"),
    [
        (["--launcher", "local", "-p", "P"], "launcher", "no effect on a local run"),
        (["-t", "soon"], "slurm", "not a time"),
        (["-a", "a'b"], "slurm", "a quote"),
        (["--job-name", "a\n#SBATCH --nodes=9"], "slurm", "line break"),
        (["--sbatch", "nodes=9"], "slurm", "--num-gpus"),
        (["--sbatch", "-N 9"], "slurm", "long name"),
        (["--mounts", "/a"], "slurm", "without --container-image"),
        (["--host=-oProxyCommand=x"], "slurm", "not [USER@]HOST"),
        (["--host", "login", "--data", "images"], "slurm", "relative"),
        (["-i", "image", "-l", "/runs/a,b"], "slurm", "cannot be mounted"),
        (["-p", "P", "-l", "/runs/100%j"], "slurm", "rewrite"),
        (["-p", "P", "--env", "MY_TOKEN=hush"], "env", "export MY_TOKEN"),
        (["-p", "P", "--env", "a b=1"], "env", "NAME=VALUE"),
        (["-p", "P", "--nccl-ub", "--env", "NCCL_NVLS_ENABLE=0"], "switched-off", "defeats --nccl-ub"),
    ],
)
def test_what_would_not_arrive_as_typed_is_refused(arguments, rule, detail):
    outcome = dry_run("flux", *arguments)
    assert (outcome.status, outcome.rules) == (2, [rule]) and detail in outcome.stderr
    assert "hush" not in outcome.stdout + outcome.stderr


def test_a_machine_without_slurm_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    outcome = call("flux", "-p", "P", "--json")
    assert (outcome.status, outcome.rules) == (2, ["cluster"]) and "--host" in outcome.stderr


@pytest.mark.parametrize(
    ("text", "expected"),
    [("30", 30), ("1:30", 1.5), ("2:00:00", 120), ("1-2", 1560), ("1-0:30", 1470), ("1-00:00:30", 1440.5), ("x", None)],
)
def test_the_forms_of_time_in_sbatchs_manual(text, expected):
    assert minutes(text) == expected


@pytest.mark.parametrize("command", ["status", "logs", "cancel"])
def test_a_command_on_something_that_is_no_run(tmp_path, command):
    assert call(command, tmp_path, "--json").rules == ["run"]


# These say where the script is submitted, and how it is followed. tests/slurm submits with each.
THROUGH_SSH = {"port": 2222, "identity": "key", "remote_dir": "there"}
AROUND_THE_SCRIPT = {"detach": True, "log_dir": "elsewhere", "label": "mine"}
AROUND_THE_SCRIPT |= {"skip_import_checkpoint": True, "skip_dataset_download": True}
IN_THE_SCRIPT = [
    option
    for option in (*options_of(Cluster), *options_of(Launch))
    if option.name not in {"launcher", *THROUGH_SSH, *AROUND_THE_SCRIPT}
]
NEEDED_FLAGS = {"container": "-i image", "mounts": "-i image", "requeues": "--save", "save_seconds": "--save"}
NEEDED_FLAGS["overlay"] = "-i image"


def other_value(option):
    by_name = {"env": "A=1", "time_limit": "5", "container": "apptainer", "gpu_request": "none"}
    by_name["overlay"] = OVERLAY
    return by_name.get(option.name) or {bool: True, int: 1}.get(option.kind, "other")


@pytest.mark.parametrize("option", IN_THE_SCRIPT, ids=lambda option: option.name)
def test_every_option_of_a_launch_changes_the_script(option):
    base = f"flux --launcher slurm {NEEDED_FLAGS.get(option.name, '')}"
    before, after = dry_run(base), dry_run(base, *as_typed(option.name, other_value(option)).split())
    assert (before.rules, after.rules) == ([], [])
    assert dry_run(base).json["sbatch"] == before.json["sbatch"] != after.json["sbatch"]


def test_only_a_slurm_launch_has_a_script():
    assert dry_run("flux").json["sbatch"] is None and dry_run("flux --launcher slurm").json["sbatch"]


@pytest.mark.parametrize(("name", "value"), THROUGH_SSH.items())
def test_an_option_of_ssh_is_refused_without_a_host(name, value):
    flags = as_typed(name, value).split()
    assert dry_run("flux --host login", *flags).rules == []
    (fault,) = dry_run("flux --launcher slurm", *flags).json["faults"]
    assert fault["message"] == f"{flags[0]} has no effect without --host"


@pytest.mark.parametrize(("name", "value"), AROUND_THE_SCRIPT.items())
def test_how_a_job_is_followed_is_no_part_of_its_script(name, value):
    given = dry_run("flux --launcher slurm", *as_typed(name, value).split())
    assert (given.rules, given.json["sbatch"]) == ([], dry_run("flux --launcher slurm").json["sbatch"])


def requested(line, *more):
    return dict(re.findall(r"#SBATCH --(mem\S*|cpus-per-task)=(\d+)", dry_run(line, *more, "-p", "P").json["sbatch"]))


def test_a_job_asks_for_the_memory_of_its_saves_and_the_cores_of_its_loaders(photos):
    plain, saving = (requested(f"llm --model llama3-8b {flag}") for flag in ("", "--save"))
    # Two copies of 12 bytes for each of 8.03 billion parameters are 179.5 GiB.
    assert int(saving["mem"]) - int(plain["mem"]) in (179, 180)
    assert requested("flux --loader-processes 7 --sbatch mem-per-cpu=9 --data", photos) == {
        "cpus-per-task": "9",
        "mem-per-cpu": "9",
    }

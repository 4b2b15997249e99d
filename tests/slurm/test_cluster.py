"""Jobs on the test cluster."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.helpers import ROOT, call, recipe_of, script
from tests.inputs import chat, write_lines
from tests.launching.test_failures import wait_until
from tests.ranks import trained
from tests.real_data import reworded
from tests.slurm.conftest import IDLE, SSH_PORT

TOKEN, KEY = "hf_not0a0real0token", "0not0a0real0key"
AWKWARD = 'it\'s a "path" $(touch pwned) `id`; é'
pytestmark = pytest.mark.usefixtures("long_job")  # which must start early


def submit(cluster, *arguments):
    outcome = cluster.megarecipes(*IDLE, *arguments)
    assert (outcome.status, outcome.json["state"]) == (0, "submitted"), outcome.stderr
    return outcome.json


def wait_for_start(cluster, job):
    wait_until(lambda: cluster.megarecipes("status", job["run_dir"]).json["state"] == "running", seconds=60)


def arguments_of_all_processes():
    return [" ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"])]


def files_with(text, *folders):
    files = [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
    return [path for path in files if text.encode() in path.read_bytes()]


def test_flux_trains_across_two_nodes_with_the_local_losses(cluster, photos, tmp_path):
    data, log_dir = shutil.copytree(photos, tmp_path / f"{AWKWARD}\n"), tmp_path / "runs" / AWKWARD
    flags = (
        "--fsdp-double-buffer --gpu cpu --gpus-per-node 1 --max-steps 4 --launcher slurm --account A --partition batch"
    )
    command = script("flux", *flags.split(), "--data", data, "--log-dir", log_dir, "--json", "-hf", TOKEN)
    command += [
        "--env",
        f"NCCL_NOTE={AWKWARD}\n/nemo_run",
        "--setup",
        'echo "token of ${#HF_TOKEN}, key of ${#WANDB_API_KEY}"',
    ]
    variables = cluster.variables | {"WANDB_API_KEY": KEY, "SBATCH_PARTITION": "batch", "SBATCH_EXPORT": "NONE"}
    # Through stdin, so that the token is in no arguments but the command's own.
    launch = f"import os; os.execv({sys.executable!r}, {command!r})"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    attached = subprocess.Popen(cluster.inside(sys.executable, "-"), env=variables, text=True, **pipes)
    attached.stdin.write(launch)
    attached.stdin.close()
    wait_until(lambda: list(log_dir.glob("*/logs/rank-1.log")) or attached.poll() is not None)
    assert not [line for line in arguments_of_all_processes() if TOKEN in line or KEY in line]
    nodes = cluster.run("squeue", "--noheader", "--name=flux-tiny", "--format=%N").stdout
    stdout, stderr = attached.stdout.read(), attached.stderr.read()

    assert stdout, stderr
    report = json.loads(stdout)
    assert (attached.wait(), report["state"], nodes.strip()) == (0, "succeeded", "n[1-2]"), stderr
    assert report["effective"]["fsdp_double_buffer"] and report["effective"]["ranks"] == 2
    local = trained(recipe_of("flux", data=photos, max_steps=4, num_gpus=1))
    assert report["losses"] == pytest.approx(local.losses, rel=1e-4)

    folder = Path(report["run_dir"])
    assert folder.parent == log_dir and (folder / "job.sh").read_text() == report["sbatch"]
    assert json.loads((folder / "environment.json").read_text())["variables"]["NCCL_NOTE"] == f"{AWKWARD}\n/nemo_run"
    assert f"token of {len(TOKEN)}, key of {len(KEY)}" in (folder / "logs/slurm.log").read_text()
    assert not list(cluster.home.rglob("pwned")) + list(tmp_path.rglob("pwned"))
    for secret in (TOKEN, KEY):
        assert not files_with(secret, tmp_path) and secret not in stdout + stderr


def test_submission_through_ssh_from_a_profile(cluster, text, tmp_path):
    profiles = cluster.home / ".config/megarecipes/clusters"
    profiles.mkdir(parents=True)
    settings = {"host": "root@127.0.0.1", "port": SSH_PORT, "identity": "~/.ssh/key", "python": sys.executable}
    (profiles / "far.yaml").write_text(json.dumps(settings | {"remote_dir": AWKWARD, "gpu": "cpu", "num_gpus": 1}))
    flags = ["llm", "--cluster", "far", "--max-steps", 4, "--log-dir", tmp_path, "--label", "from afar"]
    assert cluster.megarecipes(*flags, "--data", "/no/such.jsonl").rules == ["paths"]
    assert cluster.megarecipes(*flags, "--port", SSH_PORT + 1).rules == ["ssh"]
    assert cluster.megarecipes(*flags, "-hf", TOKEN).rules == ["secret"]

    watched = ["--val-data", reworded(text), "--val-every", 4, "--sample-prompt", "it's $(this)", "--sample-steps", 2]
    outcome = cluster.megarecipes(*flags, "--data", text, *watched, HF_TOKEN=TOKEN)
    assert (outcome.status, outcome.json["state"]) == (0, "succeeded"), outcome.stderr
    assert outcome.json["losses"] == pytest.approx(trained(recipe_of("llm", data=text, max_steps=4, num_gpus=1)).losses)
    local = Path(outcome.json["run_dir"])
    assert (cluster.home / AWKWARD / local.name / "result.json").read_text() == (local / "result.json").read_text()
    assert "from afar" in call("report", local).stdout
    assert [each["step"] for each in outcome.json["validation"]] == [0, 4]
    assert len(list(local.glob("samples/*.txt"))) == 2
    assert "distributed_backend=gloo" in cluster.megarecipes("logs", local, "--follow").json["logs"]["rank-0.log"]
    assert not files_with(TOKEN, tmp_path, cluster.home / AWKWARD, cluster.home / ".nemo_run")


def test_what_files_imply_is_read_on_the_cluster(cluster):
    """The launch is from outside the home folder there, so it cannot read these paths itself."""
    (cluster.home / "v-model/scheduler").mkdir(parents=True)
    (cluster.home / "v-model/scheduler/scheduler_config.json").write_text('{"prediction_type": "v_prediction"}')
    write_lines(cluster.home / "chats.jsonl", [chat()] * 12)

    def planned(*flags):
        there = ["--host", "root@127.0.0.1", "--port", SSH_PORT, "--identity", cluster.home / ".ssh/key"]
        command = script(*flags, *there, "--model", "tiny", "--dry-run", "--json")
        return cluster.run("env", "--chdir=/", *command).json["plan"]

    plan = planned("llm", "--data", "chats.jsonl", "--epochs", 1)  # the login node's Python has no package
    assert (plan["data"]["pack"], "max_steps" in plan["origins"]) == (False, False)
    plan = planned("llm", "--data", "chats.jsonl", "--epochs", 1, "--python", sys.executable)
    assert (plan["data"]["path"], plan["data"]["pack"]) == (str(cluster.home / "chats.jsonl"), False)
    assert plan["training"]["max_steps"] == 3
    assert planned("diffusion", "--init-from", cluster.home / "v-model")["data"]["objective"] == "v"


def test_the_job_runs_the_code_that_was_submitted_and_its_error_is_shown(cluster, tmp_path):
    for package in ("recipes", "launchers", "perf_scripts"):
        shutil.copytree(ROOT / package, tmp_path / package)
    worker = tmp_path / "launchers/worker.py"
    original = worker.read_text()
    worker.write_text(original.replace("recipe = folder.recipe()", "raise KeyError('an edit')"))
    flags = ["--gpu", "cpu", "-p", "batch", "--detach", "--sbatch", "hold", "--json"]
    job = cluster.run(sys.executable, tmp_path / "perf_scripts/llm.py", *flags).json
    worker.write_text(original)
    waiting = cluster.megarecipes("status", job["run_dir"])
    assert (waiting.status, waiting.json["state"], waiting.json["reason"]) == (0, "pending", "JobHeldUser")
    cluster.run("scontrol", "release", job["job_id"])
    outcome = cluster.megarecipes("status", job["run_dir"], "--wait")
    assert (outcome.status, outcome.json["error"]["message"]) == (1, "KeyError: 'an edit'")
    assert "raise KeyError('an edit')" in outcome.stderr


def test_a_worker_without_what_the_plan_needs_stops_at_once(cluster):
    """FLUX dev, on a node whose eight GPUs are only declared."""
    flags = "--fsdp-double-buffer --launcher slurm --account A --partition batch --precision fp8 --sbatch nodelist=n2"
    assert cluster.megarecipes("flux", *flags.split()).rules == ["stack"]
    outcome = cluster.megarecipes("flux", *flags.split(), "--python", sys.executable)
    assert (outcome.status, outcome.json["plan"]["model"]) == (1, "flux-dev")
    assert "--precision fp8 needs Transformer Engine" in outcome.json["error"]["message"]


@pytest.mark.parametrize(
    ("flags", "rule", "detail"),
    [
        ("--partition gpu", "partition", "it has batch, closed, retired, urgent"),
        ("--partition closed --account chemistry", "account", "--account physics"),
        ("--partition retired", "partition", "is DOWN"),
        ("--time-limit 1-00:00:00", "time-limit", "--time-limit 4:00:00"),
        ("--num-gpus 32", "partition", "4 nodes, and batch has 2"),
        ("--num-gpus 16 --gpus-per-node 16 --cpus-per-task 2", "gpus", "Slurm has 8"),
        ("--cpus-per-task 8", "partition", "--cpus-per-task 4"),
        ("--gpu b200", "gpus", "--gpu h100"),
        ("--constraint fast", "sbatch", "feature"),
        ("--sbatch no-such-option", "sbatch", "no-such-option"),
        ("--container-image image.sqsh", "container", "no pyxis"),
        ("--container apptainer -i image.sif --mounts /no/such:/data", "paths", "/no/such"),
        ("--mpi mystery", "cluster", "mystery"),
    ],
)
def test_what_the_cluster_would_refuse_is_refused_first(cluster, tmp_path, flags, rule, detail):
    outcome = cluster.megarecipes("flux", "--detach", "--log-dir", tmp_path / "runs", *flags.split())
    assert (outcome.status, outcome.rules) == (2, [rule]) and detail in outcome.stderr
    assert not (tmp_path / "runs").exists()


def test_ctrl_c_leaves_the_job_and_cancel_leaves_nothing(cluster, tmp_path):
    command = script("llm", "--gpu", "cpu", "--gpus-per-node", 1, "-p", "batch", "--max-steps", 10**6, "-l", tmp_path)
    attached = psutil.Popen(cluster.inside(*command), env=cluster.variables, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: len(list(tmp_path.glob("*/logs/rank-?.log"))) == 2 and list(tmp_path.glob("*/job.json")))
    time.sleep(1)
    attached.children()[0].send_signal(signal.SIGINT)
    (folder,) = tmp_path.iterdir()
    assert f"megarecipes cancel {folder}" in attached.communicate(timeout=60)[1] and attached.returncode == 130

    def workers():
        return [line for line in arguments_of_all_processes() if line.endswith("-m launchers.worker .")]

    assert len(workers()) >= 2
    assert (cluster.megarecipes("cancel", folder).status, workers()) == (0, [])
    outcome = cluster.megarecipes("status", folder)
    assert (outcome.status, outcome.json["state"]) == (1, "cancelled")


def test_running_out_of_memory_is_named(cluster):
    outcome = cluster.megarecipes("status", submit(cluster, "--sbatch", "mem=100M")["run_dir"], "--wait")
    assert outcome.status == 1 and "ran out of host memory" in outcome.json["error"]["message"]


def test_a_python_users_experiment(cluster):
    outcome = cluster.run(sys.executable, ROOT / "examples" / "on_slurm.py", PYTHONPATH=str(ROOT))
    assert outcome.status == 0, outcome.stderr[-3000:]
    folder = outcome.stdout.split()[-1]
    report = cluster.megarecipes("status", folder, "--wait").json
    assert report["losses"] == pytest.approx(trained(recipe_of("flux", num_gpus=1, max_steps=5)).losses, rel=1e-4)


def test_a_lost_node_is_named(cluster):
    job = submit(cluster, "--setup", "sleep 900", "--sbatch", "nodelist=n2")
    wait_for_start(cluster, job)
    cluster.run("scontrol", "update", "nodename=n2", "state=down", "reason=test")
    outcome = cluster.megarecipes("status", job["run_dir"], "--wait")
    cluster.run("scontrol", "update", "nodename=n2", "state=resume")
    assert outcome.status == 1 and "node of the job was lost" in outcome.json["error"]["message"]


def test_the_scripts_pass_shellcheck(cluster):
    scripts = [*(ROOT / "tests/fixtures/sbatch").iterdir(), *(ROOT / "scripts").iterdir(), ROOT / ".ci/run"]
    outcome = cluster.run("shellcheck", *scripts)
    assert (outcome.status, outcome.stdout) == (0, "") and len(scripts) > 10


def test_doctor_sees_the_cluster(cluster):
    outcome = cluster.megarecipes("doctor")
    assert (outcome.status, outcome.json["partitions"]) == (0, ["batch", "closed", "retired", "urgent"])


def test_a_job_inherits_nothing_of_the_job_that_submits_it_and_asks_for_no_more_than_a_node_has(cluster):
    (worker := cluster.home / "show-variables").write_text("#!/bin/sh\nenv\n")
    worker.chmod(0o755)
    theirs = {
        "SLURM_JOB_ID": "5",
        "SLURM_CPU_BIND": "quiet,mask_cpu:0x3",
        "SLURM_MEM_PER_CPU": "99",
        "TMPDIR": "/tmp/5",
    }
    theirs |= {"SLURM_RESTART_COUNT": "11", "SLURM_HINT": "nomultithread", "MINE": "kept"}
    flags = [
        "--model",
        "flux-dev",
        "--arch",
        "joint_blocks=1",
        "--arch",
        "single_blocks=1",
        "--save",
        "--loader-processes",
        20,
        "--python",
        worker,
    ]
    job = cluster.megarecipes("flux", *flags, "--launcher", "slurm", **theirs).json
    seen = dict(line.partition("=")[::2] for line in Path(job["run_dir"], "logs/slurm.log").read_text().splitlines())
    assert [name for name, value in theirs.items() if seen.get(name) == value] == ["MINE"]
    assert "#SBATCH --mem=0" in Path(job["run_dir"], "job.sh").read_text()

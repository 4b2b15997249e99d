"""A job that Slurm cuts short saves, and requeues itself."""

import time
from pathlib import Path

import psutil
import pytest

from recipes.stored.checkpoints import last_checkpoint
from tests.helpers import recipe_of
from tests.launching.test_failures import wait_until
from tests.ranks import trained

STEPS = 30


def hold_worker(cluster, folder, steps):
    """Suspends the job's one rank once it has trained. Slurm sends SIGCONT before each of its notices."""
    metrics = folder / "metrics.jsonl"
    wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") > steps)
    processes = psutil.Process(cluster.pid).children(recursive=True)
    worker, *loaders = (
        each for each in processes if each.name().startswith(("python", "pt_")) and each.cwd() == str(folder)
    )
    worker.suspend()
    assert [each.ppid() for each in loaders] == [worker.pid] * 2


def start_again(cluster, job):
    """Slurm holds a requeued job for two minutes."""
    wait_until(lambda: cluster.run("squeue", "-h", "-j", job["job_id"], "-o", "%T").stdout.strip() == "PENDING", 90)
    time.sleep(3)  # a start within the second of the last would find its credential revoked
    cluster.run("scontrol", "update", f"jobid={job['job_id']}", "starttime=now", "timelimit=60")


def submit(cluster, text, *flags):
    line = f"llm --gpu cpu --num-gpus 1 --max-steps {STEPS} --time-limit 60 --sbatch nodelist=n2 --detach"
    job = cluster.megarecipes(*line.split(), "--data", text, *flags).json
    return job, Path(job["run_dir"])


def test_a_job_requeues_at_its_time_limit_and_on_preemption_and_finishes(cluster, text):
    job, folder = submit(cluster, text, "--loader-processes", 2)
    hold_worker(cluster, folder, 0)
    cluster.run("scontrol", "update", f"jobid={job['job_id']}", "timelimit=4")  # now within its five minutes' notice
    start_again(cluster, job)
    first = last_checkpoint(folder).step

    hold_worker(cluster, folder, first)
    rival = ["--partition=urgent", "--nodelist=n2", "--exclusive", "--output=/dev/null", "--wrap=true"]
    assert cluster.run("sbatch", *rival).status == 0
    start_again(cluster, job)
    assert 0 < first < last_checkpoint(folder).step < STEPS

    outcome = cluster.megarecipes("status", folder, "--wait")
    assert (outcome.status, outcome.json["state"]) == (0, "succeeded"), outcome.stderr
    unbroken = trained(recipe_of("llm", data=text, max_steps=STEPS, num_gpus=1))
    assert outcome.json["losses"] == pytest.approx(unbroken.losses, rel=1e-5)
    assert (folder / "logs/slurm.log").read_text().count("megarecipes: start") == 3
    assert "Traceback" not in (folder / "logs/rank-0.log").read_text()


def test_requeues_are_bounded(cluster):
    """A stand-in for the workers fails after a notice, on every start."""
    worker = cluster.home / "cut-short-at-once"
    worker.write_text("#!/bin/sh\ntouch cut-short\nexit 1\n")
    worker.chmod(0o755)
    job = cluster.megarecipes("llm", "--gpu", "cpu", "--save", "--requeues", 1, "--python", worker, "--detach").json
    log = Path(job["run_dir"], "logs/slurm.log")
    wait_until(log.exists)
    start_again(cluster, job)
    outcome = cluster.megarecipes("status", job["run_dir"], "--wait")
    assert outcome.status == 1 and "no --requeues left" in outcome.json["error"]["message"]
    assert log.read_text().count("megarecipes: start") == 2

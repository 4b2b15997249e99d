"""A user's own tasks, customizations and families, as jobs."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, recipe_of
from tests.launching.test_failures import wait_until
from tests.ranks import trained
from tests.slurm.test_requeue import start_again

SUBMIT = """
import nemo_run as run
from launchers import RunFolder, slurm_executor
from recipes import RecipeError, llm

def submit(task, folder=None, **options):
    folder = folder or RunFolder.create(llm.pretrain_recipe(model="tiny", **options), "own")
    with run.Experiment("own", skip_status_at_exit=True) as experiment:
        experiment.add(task, executor=slurm_executor(folder, time_limit="60"), name="own")
        experiment.run(detach=True)
    print("folder", folder.path)
    return folder

says = 'echo "rank $RANK of $WORLD_SIZE, $MINE, $1, $TOKENIZERS_PARALLELISM, $MEGARECIPES_RUN_DIR"'
# Rank 0 ends first, or srun would kill it, and report that status.
says += '; [ $RANK = 0 ] && exec touch done; until [ -e done ]; do sleep 0.1; done; sleep 2; exit 7'
first = submit(run.Script(inline=says, args=["a b $(id)"], env={"MINE": "it's"}), gpus_per_node=1)
saves = "[ -e saved ] && exit 0; trap 'touch saved; exit 0' USR1; touch started; while :; do sleep 0.1; done"
submit(run.Script(inline=saves), num_gpus=1, save=True)
try:
    submit(run.Script(inline="true"), first)
except RecipeError as error:
    print(error)
"""


def test_a_users_script_runs_as_given_with_our_variables_exit_status_and_requeueing(cluster):
    (cluster.home / "submit.py").write_text(SUBMIT)
    outcome = cluster.run(sys.executable, "submit.py", PYTHONPATH=str(ROOT))
    assert "has a task already" in outcome.stdout, outcome.stderr[-3000:]
    failing, requeued = map(Path, re.findall(r"^folder (.*)", outcome.stdout, re.MULTILINE))
    report = cluster.megarecipes("status", failing, "--wait")
    assert (report.status, report.json["error"]["rank"]) == (1, 1), (failing / "logs/slurm.log").read_text()
    assert "exited with status 7" in report.stdout + report.stderr
    assert f"rank 1 of 2, it's, a b $(id), false, {failing}\n" in (failing / "logs/rank-1.log").read_text()
    assert "ExitCode=7:0" in cluster.run("scontrol", "show", "job", report.json["job_id"]).stdout

    wait_until((requeued / "started").exists)
    job = cluster.megarecipes("status", requeued).json
    cluster.run("scontrol", "update", f"jobid={job['job_id']}", "timelimit=4")
    start_again(cluster, job)
    assert cluster.megarecipes("status", requeued, "--wait").json["state"] == "succeeded"
    assert (requeued / "logs/slurm.log").read_text().count("megarecipes: start") == 2


def test_the_example_of_a_script_trains_on_two_ranks(cluster):
    outcome = cluster.run(sys.executable, ROOT / "examples" / "script_on_slurm.py", PYTHONPATH=str(ROOT))
    assert outcome.status == 0, outcome.stderr[-3000:]
    folder = Path(outcome.stdout.split()[-1])
    assert cluster.megarecipes("status", folder, "--wait").json["state"] == "succeeded"
    losses = [*map(float, re.findall(r"step \d: loss (\S+)", (folder / "logs/rank-0.log").read_text()))]
    assert losses == pytest.approx(trained(recipe_of("flux", num_gpus=1, max_steps=5)).losses, rel=1e-4)


def test_a_queued_job_has_its_own_copy_of_an_added_family_and_a_customization(cluster, added_family, tmp_path):
    packages, file = (
        shutil.copytree(added_family, tmp_path / "packages"),
        shutil.copy(ROOT / "examples/customize.py", tmp_path),
    )
    flags = ["wide", "--gpu", "cpu", "--num-gpus", 1, "--max-steps", 2, "--customize", f"{file}:customize"]
    flags += ["--detach", "--sbatch", "hold", "--json"]
    job = cluster.run(sys.executable, "-m", "perf_scripts", *flags, PYTHONPATH=f"{ROOT}:{packages}").json
    shutil.rmtree(tmp_path)
    cluster.run("scontrol", "release", job["job_id"])
    report = cluster.megarecipes("status", job["run_dir"], "--wait", PYTHONPATH=f"{ROOT}:{added_family}").json
    assert (report["state"], report["effective"]["towers"]["language"]["blocks"]) == ("succeeded", 2)
    assert "rank 0 has done step 2" in Path(job["run_dir"], "logs/rank-0.log").read_text()

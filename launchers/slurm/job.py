"""Submitting a run, and following it with squeue, which needs no accounting database."""

import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launchers.run_folder import CUT_SHORT, HUNG, START, RunFolder
from launchers.settings import Launch
from launchers.slurm.checks import job_faults
from launchers.slurm.cluster import Cluster
from launchers.slurm.login import Login, complaint
from launchers.slurm.preflight import cluster_faults, within_nodes
from launchers.slurm.script import JOB_ID, LOG, sbatch_script
from launchers.task import worker_task
from recipes.checks.downloads import download_faults
from recipes.spec.faults import RecipeError, refusal
from recipes.spec.options import accept, make_part, options_of

if TYPE_CHECKING:
    import nemo_run as run

SETTINGS = ("overlay", *(each.name for each in options_of(Cluster)))
WAITING = {"PENDING": "pending", "REQUEUED": "pending", "REQUEUE_HOLD": "pending", "CONFIGURING": "pending"}
WAITING |= dict.fromkeys(("RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "STAGE_OUT", "UNREACHABLE"), "running")
# Slurm's states, what it writes to the log for each, and what to tell the user. The log outlasts squeue's memory.
ENDINGS = [
    (
        "OUT_OF_MEMORY",
        r"oom.kill|Out Of Memory|[Ee]xceeded .*memory limit",
        "the job ran out of host memory; ask for more with --sbatch mem=...",
    ),
    ("TIMEOUT", r"DUE TO TIME LIMIT", "the job reached its time limit; raise --time-limit"),
    ("NODE_FAIL", r"DUE TO NODE FAILURE", "a node of the job was lost; submit it again"),
    ("PREEMPTED", r"DUE TO PREEMPTION", "the job was preempted; submit it again"),
    ("DEADLINE", r"DUE TO DEADLINE", "the job could not end before its deadline; submit it again"),
    ("CANCELLED", r"\*\*\* JOB .* CANCELLED AT \S+ (DUE TO SIGNAL .*)?\*\*\*", "the job was cancelled"),
]
FIRST_ENDING = re.compile(
    r"tasks? (\d+)[\d,-]*: (Exited|Killed|Segmentation fault|Aborted|Bus error|Illegal instruction)"
)


def slurm_executor(folder: RunFolder, env: Mapping[str, str] | None = None, **settings: Any) -> "run.SlurmExecutor":
    """An executor for `worker_task(folder)` or a task of your own. Keywords are the Slurm flags and `overlay`."""
    from launchers.slurm.executor import make_executor

    known = {each.name: each for each in (*options_of(Cluster), *options_of(Launch))}
    given, faults = accept({name: known[name] for name in SETTINGS}, settings, "Slurm")
    variables = tuple(f"{name}={value}" for name, value in (env or {}).items())
    launch = make_part(Launch, given | {"log_dir": str(folder.path.parent), "env": variables})
    recipe, cluster = folder.recipe(), make_part(Cluster, given)
    if faults := [*faults, *launch.faults(), *job_faults(recipe, cluster, launch)]:
        raise RecipeError(faults)
    cluster = within_nodes(recipe, cluster)
    script = sbatch_script(recipe, cluster, launch)
    faults = cluster_faults(recipe, cluster, launch, script)
    if faults := faults or ([] if cluster.host else download_faults(recipe, fetch=True)):
        raise RecipeError(faults)
    return make_executor(folder, cluster, script, launch)


def submit(folder: RunFolder, cluster: Cluster, script: str) -> "Job":
    import tempfile

    import nemo_run as run
    from invoke.exceptions import UnexpectedExit

    from launchers.nemo_run_patches import keep_job_lists_in
    from launchers.slurm.executor import make_executor

    executor = make_executor(folder, cluster, script)
    # nemo-run hands its own folder to a shell unquoted, so that folder is never the user's. sbatch keeps a copy.
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        keep_job_lists_in(Path(home))
        if not cluster.host:
            executor.tunnel = run.LocalTunnel(job_dir=f"{home}/experiments")
        quiet = {"log_level": "ERROR", "clean_mode": True, "enable_goodbye_message": False, "skip_status_at_exit": True}
        try:
            with run.Experiment("megarecipes", base_dir=home, **quiet) as experiment:
                experiment.add(worker_task(folder), executor=executor, name="workers")
                experiment.run(detach=True)
        except UnexpectedExit as error:
            message = f"the job was not submitted: {' '.join(error.result.stderr.split())[-400:]}"
            folder.finish("failed", error={"rank": None, "message": message, "log": str(folder.path / "job.sh")})
            raise refusal("sbatch", message, f"see {folder.path / 'job.sh'}") from None
    job = Job.of(folder)
    assert job
    return job


@dataclass(frozen=True)
class Job:
    folder: RunFolder
    id: str
    login: Login
    run_dir: str  # as the cluster sees it

    @classmethod
    def of(cls, folder: RunFolder) -> "Job | None":
        """The folder's job. None for a local run, and for one that was left to sbatch and has not started."""
        if not (stored := folder.job()):
            return None
        login = Login(**stored["login"])
        if not stored["id"]:
            stored["id"] = "".join(login.run("cat", f"{stored['run_dir']}/{JOB_ID}").stdout.split()[-1:])
        return cls(folder, stored["id"], login, stored["run_dir"]) if stored["id"] else None

    def result(self) -> dict[str, Any]:
        """The run's result as it stands. Its state is "pending" or "running" until the job has ended."""
        known = self.folder.result()
        if not (self.folder.path / "result.json").exists() or known["state"] == "succeeded":
            state, reason = self._slurm_state()
            if self.login.host and self.login.pull(self.run_dir, self.folder.path).returncode and state != "PENDING":
                state, reason = "UNREACHABLE", f"no answer from {self.login.host}"
            known = self.folder.result()
            if state in WAITING and not (state == "UNREACHABLE" and known["state"] == "succeeded"):
                return known | {"state": WAITING[state], "error": None, "job_id": self.id, "reason": reason}
            if known["state"] != "succeeded":
                return self._finish(state) | {"job_id": self.id}
        return self.folder.result() | {"job_id": self.id}

    def follow(self, on_step: Callable[[dict[str, Any]], None], on_state: Callable[[str], None]) -> dict[str, Any]:
        shown, said, pause = 0, "", 0.5
        while True:
            result = self.result()
            for step in self.folder.steps()[shown:]:
                on_step(step)
                shown += 1
            if result["state"] not in WAITING.values():
                return result
            if said != (now := result["state"] + (f" ({result['reason']})" if result["reason"] else "")):
                on_state(said := now)
            time.sleep(pause := min(1.2 * pause, 15))  # a long job must not keep the controller busy

    def cancel(self) -> None:
        if (done := self.login.run("scancel", self.id)).returncode:
            raise refusal("cluster", f"cannot cancel job {self.id}: {complaint(done)}", f"run scancel {self.id} there")

    def _slurm_state(self) -> tuple[str, str]:
        queue = self.login.run("squeue", "--noheader", "--states=all", f"--jobs={self.id}", "--format=%T|%r")
        if "|" in queue.stdout:
            state, reason = queue.stdout.strip().splitlines()[-1].split("|", 1)
            return state, "" if reason == "None" else reason
        if queue.returncode and "Invalid job id" not in queue.stderr:
            return "UNREACHABLE", complaint(queue)  # a controller that is busy or restarting has not ended the job
        past = self.login.run(
            "sacct", "--noheader", "--parsable2", "--allocations", f"--jobs={self.id}", "--format=State"
        )
        return [*past.stdout.split(), "UNKNOWN"][0], ""

    def _finish(self, state: str) -> dict[str, Any]:
        log = self.folder.path / LOG
        said = log.read_text(errors="replace").rpartition(START)[2] if log.exists() else ""
        for ending, pattern, message in ENDINGS:
            if state == ending or re.search(pattern, said, re.IGNORECASE):
                error: dict[str, Any] = {"rank": None, "message": message, "log": str(log)}
                return self.folder.finish("cancelled" if ending == "CANCELLED" else "failed", error=error)
        if hung := [each for each in self.folder.errors() if each["message"].startswith(HUNG)]:
            error = hung[0]
        elif (self.folder.path / CUT_SHORT).exists():
            message = "the job was cut short, and has no --requeues left; carry on with --resume"
            error = {"rank": None, "message": message, "log": str(log)}
        # A rank that a signal kills leaves no word of its own, and the others then fail for want of it.
        elif (first := FIRST_ENDING.search(said)) and not first[2].startswith("Exited"):
            error = {"rank": int(first[1]), "message": first[2], "log": str(self.folder.log(int(first[1])))}
        else:
            last = said.lstrip(" 0123456789").strip().splitlines()[:1] or [
                "it left no log; is the run folder on a shared file system?"
            ]
            error = {"rank": None, "message": f"the job ended as {state}: {last[0]}", "log": str(log)}
            error = [*self.folder.errors(), error][0]
        return self.folder.finish("failed", error=error)

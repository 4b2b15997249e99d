"""Starts a run, here or on Slurm, and shows it until it ends."""

import sys
from collections.abc import Callable
from shlex import quote
from typing import Any

from launchers.local import run_locally
from launchers.run_folder import RunFolder
from launchers.slurm.job import Job, submit
from perf_scripts.planning.verdict import Verdict, with_variables
from perf_scripts.terminal import display, preparing


def launch(verdict: Verdict, folder: RunFolder, report: dict[str, Any]) -> None:
    """Run the folder's plan where the verdict says, and add its result to `report`."""
    report["run_dir"] = str(folder.path)
    if verdict.cluster is None:
        print(f"starting the workers, which first import NeMo; logs are in {folder.log(0).parent}", flush=True)
        with with_variables(verdict.launch.variables):
            report |= run_locally(folder, _progress(folder))
    else:
        job, run = submit(folder, verdict.cluster, verdict.launch.variables), quote(str(folder.path))
        print(f"submitted job {job.id}\n  megarecipes status {run}\n  megarecipes cancel {run}", flush=True)
        if verdict.cluster.detach:
            report |= {"state": "submitted", "job_id": job.id}
            return
        report |= follow(job)
    print("\n" + outcome(report, folder), file=sys.stderr if report["error"] else sys.stdout)


def show_dry_run(verdict: Verdict) -> None:
    if verdict.sbatch:
        print(verdict.sbatch)
    print("no faults; nothing was submitted (--dry-run)")


def follow(job: Job) -> dict[str, Any]:
    """The job's result, once it has ended. Ctrl-C leaves it running."""
    try:
        return job.follow(_progress(job.folder), lambda state: print(f"  {state}", flush=True))
    except KeyboardInterrupt:
        print(f"\njob {job.id} goes on; to stop it: megarecipes cancel {quote(str(job.folder.path))}", file=sys.stderr)
        raise


def outcome(result: dict[str, Any], folder: RunFolder) -> str:
    return preparing.outcome(result, folder) if folder.work() else display.outcome(result, folder.steps())


def _progress(folder: RunFolder) -> Callable[[dict[str, Any]], None]:
    return preparing.progress() if folder.work() else display.progress(folder.recipe(), sys.stdout)

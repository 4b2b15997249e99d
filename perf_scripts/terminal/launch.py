"""Starts a run, here or on Slurm, and shows it until it ends."""

import sys
from collections.abc import Callable
from shlex import quote
from typing import Any

from launchers.local import local_variables, run_locally
from launchers.peaks import earlier_peaks, note_launch
from launchers.run_folder import RunFolder
from launchers.slurm.job import Job, submit
from launchers.slurm.staging import SCRIPT, stage_for_sbatch
from perf_scripts.planning.verdict import Verdict, with_variables
from perf_scripts.terminal import outcome as summary
from perf_scripts.terminal import preparing
from perf_scripts.terminal.progress import progress
from recipes.spec.options import as_words


def launch(verdict: Verdict, folder: RunFolder, report: dict[str, Any], write_only: bool = False) -> None:
    """Run the folder's plan where the verdict says, and add its result to `report`."""
    report["run_dir"] = str(folder.path)
    note_launch(verdict.recipe, folder, verdict.cluster)
    folder.save_launch([word for part in (verdict.launch, verdict.cluster) if part for word in as_words(part)])
    if verdict.cluster is None:
        print(f"starting the workers, which first import NeMo; logs are in {folder.log(0).parent}", flush=True)
        with with_variables(local_variables(verdict.launch)):
            report |= run_locally(folder, _progress(folder))
    elif write_only:
        script = stage_for_sbatch(folder, verdict.cluster, str(verdict.sbatch))
        report |= {"state": "written", "script": script, "sbatch": (folder.path / SCRIPT).read_text(errors="replace")}
        where = f", on {verdict.cluster.host}" if verdict.cluster.host else ""
        print(f"nothing was submitted (--write-only); to submit{where}:\n  sbatch {quote(script)}")
        return
    else:
        job, run = submit(folder, verdict.cluster, str(verdict.sbatch)), quote(str(folder.path))
        print(f"submitted job {job.id}\n  megarecipes status {run}\n  megarecipes cancel {run}", flush=True)
        if verdict.cluster.detach:
            report |= {"state": "submitted", "job_id": job.id}
            return
        report |= follow(job)
    earlier_peaks(verdict.recipe, verdict.cluster)  # which records this one
    print("\n" + outcome(report, folder), file=sys.stderr if report["error"] else sys.stdout)


def show_dry_run(verdict: Verdict) -> None:
    if verdict.sbatch:
        print(verdict.sbatch)
        print("the script runs in a run folder; --write-only writes both, for plain sbatch")
    print("no faults; nothing was submitted (--dry-run)")


def follow(job: Job) -> dict[str, Any]:
    """The job's result, once it has ended. Ctrl-C leaves it running."""
    try:
        return job.follow(_progress(job.folder), lambda state: print(f"  {state}", flush=True))
    except KeyboardInterrupt:
        print(f"\njob {job.id} goes on; to stop it: megarecipes cancel {quote(str(job.folder.path))}", file=sys.stderr)
        raise


def outcome(result: dict[str, Any], folder: RunFolder) -> str:
    prepares = "out" in (folder.work() or {})
    return preparing.outcome(result, folder) if prepares else summary.outcome(result, folder)


def _progress(folder: RunFolder) -> Callable[[dict[str, Any]], None]:
    return preparing.progress() if folder.work() else progress(folder.recipe(), sys.stdout)

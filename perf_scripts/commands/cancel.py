"""stop a Slurm job, and wait until it has stopped"""

import time
from typing import Any

from launchers.run_folder import RunFolder
from launchers.slurm.job import WAITING, Job
from perf_scripts.planning.parser import Parser
from recipes.spec.faults import refusal


def run(arguments: list[str], report: dict[str, Any]) -> None:
    folder = RunFolder.open(Parser.for_run("cancel", __doc__).parse_args(arguments).run)
    job = Job.of(folder)
    if job is None and folder.job():
        raise refusal("run", f"no job has started in {folder.path}", "cancel one that waits with scancel")
    if job is None:
        raise refusal("run", f"{folder.path} was not submitted to Slurm", "stop a local run with Ctrl-C")
    if job.result()["state"] in WAITING.values():
        job.cancel()
    while (result := job.result())["state"] in WAITING.values():
        time.sleep(1)
    print(f"job {job.id}: {result['state']}")
    report |= result | {"state": "checked", "job_state": result["state"]}

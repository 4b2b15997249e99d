"""show the state of a run"""

from typing import Any

from launchers.run_folder import RunFolder
from launchers.slurm.job import Job
from perf_scripts.planning.parser import Parser
from perf_scripts.terminal.launch import follow, outcome


def run(arguments: list[str], report: dict[str, Any]) -> None:
    parser = Parser.for_run("status", __doc__)
    parser.add_argument("--wait", "--watch", action="store_true", help="follow a Slurm job to its end")
    parsed = parser.parse_args(arguments)
    folder = RunFolder.open(parsed.run)
    job = Job.of(folder)
    if job and parsed.wait:
        follow(job)
    report |= job.result() if job else folder.result()
    if not job and folder.job():
        report |= {"state": "written", "reason": "it was left to sbatch, and no job has started in it"}
    print(outcome(report, folder))

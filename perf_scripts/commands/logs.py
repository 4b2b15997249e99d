"""print the log of one rank, and Slurm's"""

from typing import Any

from launchers.run_folder import RunFolder
from launchers.slurm.job import Job
from launchers.slurm.script import LOG
from perf_scripts.planning.parser import Parser
from recipes.spec.faults import refusal


def run(arguments: list[str], report: dict[str, Any]) -> None:
    parser = Parser.for_run("logs", __doc__)
    parser.add_argument("--rank", type=int, default=0, metavar="N", help="the rank (default: 0)")
    parsed = parser.parse_args(arguments)
    folder = RunFolder.open(parsed.run)
    job = Job.of(folder)
    if not 0 <= parsed.rank < (ranks := folder.recipe().hardware.num_gpus):
        raise refusal("run", f"the run has no rank {parsed.rank}", f"give --rank a number from 0 to {ranks - 1}")
    if job:
        job.result()  # which fetches the logs of a remote run
    paths = [path for path in (folder.path / LOG, folder.log(parsed.rank)) if path.exists()]
    report["logs"] = {path.name: path.read_text(errors="replace") for path in paths}
    print("\n".join(f"== {name}\n{text}" for name, text in report["logs"].items()) or "the run has not started")

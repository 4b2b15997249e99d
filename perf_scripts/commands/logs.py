"""print the log of one rank, and Slurm's"""

import time
from pathlib import Path
from typing import Any

from launchers.run_folder import RunFolder
from launchers.slurm.job import WAITING, Job
from launchers.slurm.script import LOG
from perf_scripts.planning.parser import Parser
from recipes.spec.faults import refusal


def run(arguments: list[str], report: dict[str, Any]) -> None:
    parser = Parser.for_run("logs", __doc__)
    parser.add_argument("--rank", type=int, default=0, metavar="N", help="the rank (default: 0)")
    parser.add_argument("--follow", action="store_true", help="go on printing until a Slurm job ends")
    parsed = parser.parse_args(arguments)
    folder = RunFolder.open(parsed.run)
    job = Job.of(folder)
    if not 0 <= parsed.rank < (ranks := folder.recipe().hardware.num_gpus):
        raise refusal("run", f"the run has no rank {parsed.rank}", f"give --rank a number from 0 to {ranks - 1}")
    if parsed.follow and not job:
        raise refusal("run", "--follow is for a job that was submitted to Slurm", "drop --follow")
    shown: dict[str, str] = report.setdefault("logs", {})
    last, pause = "", 0.5
    while True:
        is_running = job and job.result()["state"] in WAITING.values()  # asking fetches the logs of a remote run
        for path in filter(Path.exists, (folder.path / LOG, folder.log(parsed.rank))):
            text = path.read_text(errors="replace")
            if new := text[len(shown.get(path.name, "")) :]:
                print("" if last == path.name else f"== {path.name}\n", new, sep="", end="", flush=True)
                last = path.name
            shown[path.name] = text
        if not (parsed.follow and is_running):
            break
        time.sleep(pause := min(1.2 * pause, 15))  # a long job must not keep the controller busy
    if not shown:
        print("the run has not started")

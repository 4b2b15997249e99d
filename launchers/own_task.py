"""Runs a user's own command as one rank of a Slurm job: `python -m launchers.own_task RUN_FOLDER COMMAND...`."""

import os
import signal
import subprocess
import sys

from launchers import environment
from launchers.rank import log_to, run_as_rank
from launchers.run_folder import CUT_SHORT, RunFolder
from recipes.stored.stopping import NOTICES, can_be_requeued

RUN_DIR = "MEGARECIPES_RUN_DIR"


def main(folder: RunFolder, rank: int) -> int:
    log_to(folder.log(rank))
    if rank == 0:
        folder.save_environment(environment.describe())
    program, *arguments = sys.argv[2:]
    path = os.pathsep.join(map(os.path.abspath, os.getenv("PYTHONPATH", "").split(os.pathsep)))
    variables = os.environ | {RUN_DIR: str(folder.path), "PYTHONPATH": path, "PYTHONSAFEPATH": ""}
    try:
        task = subprocess.Popen([sys.executable if program == "python" else program, *arguments], env=variables)
    except OSError as error:
        folder.save_error(rank, f"cannot start {program}: {error.strerror}")
        return 127
    noticed: list[int] = []

    def hand_on(number: int, frame: object) -> None:
        noticed.append(number)
        task.send_signal(number)

    for number in NOTICES:
        signal.signal(number, hand_on)
    status = task.wait()
    if noticed and can_be_requeued() and not folder.has_ended() and (status == 0 or -status in noticed):
        (folder.path / CUT_SHORT).touch()
        return 0  # or srun would end the ranks that are still saving
    if status:
        ending = f"exited with status {status}" if status > 0 else f"was killed by {signal.Signals(-status).name}"
        folder.save_error(rank, f"the task {ending}")
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    run_as_rank(main)

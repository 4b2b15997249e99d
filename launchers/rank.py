"""What any program does that runs once on each rank of a run folder, under torchrun or srun."""

import contextlib
import faulthandler
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn
from urllib.parse import unquote_to_bytes

from launchers.run_folder import START, RunFolder

# torchrun's variables, by srun's. With these set, Lightning treats both launchers alike.
FROM_SLURM = {
    "RANK": "SLURM_PROCID",
    "LOCAL_RANK": "SLURM_LOCALID",
    "GROUP_RANK": "SLURM_NODEID",
    "WORLD_SIZE": "SLURM_NTASKS",
    "LOCAL_WORLD_SIZE": "SLURM_NTASKS_PER_NODE",
    "TORCHELASTIC_RUN_ID": "SLURM_JOB_ID",
}


def run_as_rank(main: Callable[[RunFolder, int], int]) -> NoReturn:
    """Call `main` with the run folder, which is the percent-encoded argument, and the rank. Exit with its status."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        os.environ.update({name: os.environ[source] for name, source in FROM_SLURM.items()})
    status = main(RunFolder(Path(os.fsdecode(unquote_to_bytes(sys.argv[1]))).absolute()), int(os.environ["RANK"]))
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)  # after a failure, a normal exit can hang on the collectives that were under way


def log_to(path: Path) -> None:
    """Send stdout and stderr to a file. This redirects the descriptors themselves, since NCCL and gloo write from C."""
    log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.write(log, f"{START}\n".encode())
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    faulthandler.enable()

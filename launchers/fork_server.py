"""Imports NeMo once, and forks the ranks of each run that it is sent. launchers/forks.py starts it."""

import contextlib
import os
import signal
import socket
import sys
import time
from multiprocessing.connection import Connection
from typing import NoReturn

from launchers import worker
from launchers.forks import ONLY_WHILE_IMPORTING
from launchers.run_folder import RunFolder
from launchers.task import STOP_NOW, STOP_SECONDS
from recipes.backend.loading import import_training


def serve(launcher: Connection) -> None:
    """Fork the ranks of each run that the launcher sends.

    Answer with the first rank that failed and its exit status, or None. Exit if ranks cannot be forked.
    """
    ready = set()
    while True:
        folder, variables = launcher.recv()
        recipe = folder.recipe()
        import_training(recipe)
        from recipes.backend.forking import can_fork

        if recipe.architecture.backend not in ready and not can_fork(recipe):
            sys.exit("an import has started CUDA, or there is no device, so ranks cannot be forked")
        ready.add(recipe.architecture.backend)
        count, ranks = recipe.hardware.num_gpus, {}
        variables |= _meeting(count)
        sys.stdout.flush()
        for rank in range(count):
            if (pid := os.fork()) == 0:
                launcher.close()
                _be_rank(folder, rank, variables)
            ranks[pid] = rank
        launcher.send(_first_failure(ranks))


def _meeting(count: int) -> dict[str, str]:
    """The variables that torchrun would give all the ranks."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    sizes = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "GROUP_RANK": "0"}
    return sizes | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": port}


def _be_rank(folder: RunFolder, rank: int, variables: dict[str, str]) -> NoReturn:
    status = 1
    try:
        from recipes.backend.forking import use_threads

        for name in ONLY_WHILE_IMPORTING:
            os.environ.pop(name, None)
        os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank))
        threads = variables["OMP_NUM_THREADS"].partition(",")[0].strip()
        use_threads(max(int(threads), 1) if threads.isdigit() else 1)
        status = worker.main(folder, rank)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def _first_failure(ranks: dict[int, int]) -> tuple[int, int] | None:
    """Waits for all the ranks. Once one has failed, the others are told to stop, and then killed."""
    failure, deadline = None, float("inf")
    while ranks:
        time.sleep(0.05)
        for pid in list(ranks):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if not ended:
                if time.monotonic() > deadline:
                    os.kill(pid, signal.SIGKILL)
                continue
            rank = ranks.pop(pid)
            if status and not failure:
                failure, deadline = (rank, os.waitstatus_to_exitcode(status)), time.monotonic() + STOP_SECONDS
                for other in ranks:
                    os.kill(other, STOP_NOW)
    return failure


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # the launcher is done, or gone
        serve(Connection(int(sys.argv[1])))
    os._exit(0)

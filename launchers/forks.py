"""Runs many plans on this machine in turn, and pays for NeMo's import once. Each run has processes of its own."""

import os
import subprocess
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

from launchers.environment import FORKED, worker_variables
from launchers.local import failure_of, interrupted, rank_threads, run_locally
from launchers.run_folder import RunFolder
from launchers.stopping import stop_signals_interrupt, stop_with_workers
from launchers.task import LAUNCHER_PID, code_variables, worker_python

# A fork keeps no pool of threads, and cannot use CUDA once its parent has. Asking NVML for devices does not count.
ONLY_WHILE_IMPORTING = {"OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
MOST_SERVERS = 4  # each holds about 1 GB


class Server:
    def __init__(self, log: Path) -> None:
        self.connection, theirs = Pipe()
        variables = os.environ | code_variables() | ONLY_WHILE_IMPORTING | {LAUNCHER_PID: str(os.getpid())}
        with theirs, open(log, "ab") as output:
            self.process = subprocess.Popen(
                [worker_python(), "-m", "launchers.fork_server", str(theirs.fileno())],
                env=variables,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # so that Ctrl-C reaches the launcher alone
            )

    def close(self) -> None:
        self.connection.close()
        self.process.kill()
        self.process.wait()


class Forks:
    """Runs folders on forked ranks.

    Libraries read variables as they load, so each environment has its own server. So has each kind of device, and each
    library of kernels.
    """

    def __init__(self, log: Path) -> None:
        self.log = log
        self.servers: dict[object, Server] = {}
        self.can_fork = True

    def run(self, folder: RunFolder) -> dict[str, Any]:
        """Train the folder's plan, and return its result.

        This falls back on `run_locally` where ranks cannot be forked, and under nsys, which must start its process
        itself.
        """
        if self.can_fork and not folder.recipe().records.nsys:
            try:
                return self._fork(folder)
            except (EOFError, ConnectionError):
                self.can_fork = False
            if folder.log(0).exists():
                lost = {"rank": None, "message": "its parent was lost", "log": str(self.log)}
                return folder.finish("failed", error=lost)
        return run_locally(folder)

    def close(self) -> None:
        while self.servers:
            self.servers.popitem()[1].close()

    def _fork(self, folder: RunFolder) -> dict[str, Any]:
        recipe = folder.recipe()
        defaults = worker_variables(recipe) | {"OMP_NUM_THREADS": str(rank_threads(recipe)), FORKED: "1"}
        own = {name: os.environ[name] for name in [*defaults, *ONLY_WHILE_IMPORTING] if name in os.environ}
        server = self._server((recipe.hardware.is_cpu, recipe.kernels.library, frozenset(os.environ.items())))
        with stop_signals_interrupt():
            try:
                server.connection.send((folder, defaults | own))
                failure = server.connection.recv()
            except KeyboardInterrupt:
                stop_with_workers(server.process.pid, folder)
                return interrupted(folder)
        return folder.finish("failed", error=failure_of(folder, *failure)) if failure else folder.result()

    def _server(self, key: object) -> Server:
        if key not in self.servers:
            if len(self.servers) == MOST_SERVERS:
                self.servers.pop(next(iter(self.servers))).close()
            self.servers[key] = Server(self.log)
        return self.servers[key]

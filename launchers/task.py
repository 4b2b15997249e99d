"""The nemo-run task of a run: one worker, given the run folder."""

import os
import signal
import sys
from typing import TYPE_CHECKING
from urllib.parse import quote

from launchers.code import ROOT, is_checkout
from launchers.environment import worker_variables
from launchers.run_folder import RunFolder

if TYPE_CHECKING:
    import nemo_run as run

# A variable that names a process on the workers' machine. They stop when it is gone.
LAUNCHER_PID = "MEGARECIPES_LAUNCHER_PID"
# A variable that names the Python of local workers, where that is not the launcher's.
PYTHON = "MEGARECIPES_PYTHON"
STOP_NOW = signal.SIGUSR2  # ends a worker without a save, which SIGTERM would make first
STOP_SECONDS = 10  # that a worker then has, to flush its metrics


def worker_task(folder: RunFolder) -> "run.Script":
    """A task for `run.Experiment.add`. Its executor must start one process for each rank, as torchrun does."""
    import nemo_run as run

    variables = {name: value for name, value in worker_variables(folder.recipe()).items() if name not in os.environ}
    variables |= code_variables()
    # nemo-run quotes and expands arguments differently for each executor. None of them touches a percent-encoded one.
    argument = quote(os.fsencode(folder.path), safe="")
    return run.Script("launchers.worker", m=True, entrypoint="python", args=[argument], env=variables)


def code_variables() -> dict[str, str]:
    """Variables that make workers import the code that launched them, and no `recipes` in their working folder."""
    variables = {"PYTHONSAFEPATH": "1"}
    if is_checkout():
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    return variables


def worker_python() -> str:
    return os.getenv(PYTHON) or sys.executable

"""Runs a recipe on this machine, through nemo-run's local executor."""

import contextlib
import os
import re
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launchers.environment import usable_cores
from launchers.overlay.folder import Overlay
from launchers.run_folder import CUT_SHORT, RunFolder
from launchers.settings import Launch
from launchers.stopping import interrupt_on_stop_signals, stop_signals_interrupt, stop_with_workers
from launchers.task import LAUNCHER_PID, PYTHON, worker_python, worker_task
from recipes.api.recipe import Recipe
from recipes.stored.weights import WeightsError

if TYPE_CHECKING:
    import nemo_run as run

POLL_SECONDS = 0.2


def local_executor(recipe: Recipe) -> "run.LocalExecutor":
    """Starts one process for each rank under torchrun, which picks a free port."""
    import nemo_run as run

    programs = [str(Path(__file__).with_name("bin")), os.path.dirname(worker_python()), os.getenv("PATH", os.defpath)]
    variables = {"PATH": os.pathsep.join(programs), PYTHON: worker_python(), LAUNCHER_PID: str(os.getpid())}
    if recipe.hardware.is_cpu and "OMP_NUM_THREADS" not in os.environ:
        variables["OMP_NUM_THREADS"] = str(rank_threads(recipe))
    return run.LocalExecutor(ntasks_per_node=recipe.hardware.gpus_per_node, launcher="torchrun", env_vars=variables)


def local_variables(launch: Launch) -> dict[str, str]:
    """The variables under which this process starts the workers of a launch."""
    if not launch.overlay:
        return launch.variables
    inherited = launch.variables.get("PYTHONPATH", os.getenv("PYTHONPATH"))
    path = os.pathsep.join(filter(None, [launch.overlay, inherited]))
    return launch.variables | {"PYTHONPATH": path, PYTHON: Overlay.open(launch.overlay).python_here}


def rank_threads(recipe: Recipe) -> int:
    """The threads of each rank. CPU ranks share the cores. Beside other GPU ranks, torchrun gives each one thread."""
    count = recipe.hardware.gpus_per_node
    return max(usable_cores() // count, 1) if recipe.hardware.is_cpu or count == 1 else 1


def run_locally(folder: RunFolder, on_step: Callable[[dict[str, Any]], None] = lambda step: None) -> dict[str, Any]:
    """Train the folder's plan, and return its result. Ctrl-C ends the run, after a save, in the state "interrupted"."""
    try:
        with stop_signals_interrupt():
            succeeded = _run(folder, on_step)
    except KeyboardInterrupt:
        return interrupted(folder)
    except OSError as error:
        return folder.finish("failed", error={"rank": None, "message": str(error), "log": str(folder.log(0))})
    if (folder.path / CUT_SHORT).exists() and not folder.errors():  # the workers had a signal that this process had not
        return interrupted(folder)
    # nemo-run's word alone is not enough: it has reported success for jobs that failed.
    if not succeeded or folder.result()["state"] != "succeeded":
        return folder.finish("failed", error=_first_failure(folder))
    return folder.result()


def interrupted(folder: RunFolder) -> dict[str, Any]:
    """The result of a run that was told to stop. It has an error if its last save failed."""
    failed_saves = [error for error in folder.errors() if error["message"].startswith(WeightsError.__name__)]
    return folder.finish("interrupted", error=next(iter(failed_saves), None))


def _run(folder: RunFolder, on_step: Callable[[dict[str, Any]], None]) -> bool:
    import nemo_run as run
    from torchx.specs import AppState, is_terminal

    from launchers.nemo_run_patches import keep_job_lists_in, state_of

    home = folder.path / "nemo_run"
    keep_job_lists_in(home)
    experiment = run.Experiment(
        "run", base_dir=str(home), log_level="ERROR", clean_mode=True, enable_goodbye_message=False
    )
    with experiment:
        experiment.add(worker_task(folder), executor=local_executor(folder.recipe()), name="workers")
        (job,), offset = experiment.jobs, 0
        try:
            experiment.run()
            interrupt_on_stop_signals()  # the scheduler has just put in handlers of its own
            while True:
                time.sleep(POLL_SECONDS)
                state = state_of(job, experiment)
                steps, offset = folder.steps_from(offset)
                for step in steps:
                    on_step(step)
                if is_terminal(state) if state else not _torchrun_of(job):
                    return state in (AppState.SUCCEEDED, None)
        finally:
            for pid in _torchrun_of(job):
                stop_with_workers(pid, folder)
            experiment.detach = True  # or leaving the block would wait for the job once more


def _torchrun_of(job: Any) -> list[int]:
    import psutil

    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child.pid] if job.task.args[0] in child.cmdline() else []
    return found


def _first_failure(folder: RunFolder) -> dict[str, Any]:
    launcher_log = next((folder.path / "nemo_run").rglob("combined.log"), Path(os.devnull))
    # A rank that a signal kills leaves no word of its own. torchrun names the first that it saw die.
    first = re.search(r"failed \(exitcode: (-?\d+)\) local_rank: (\d+)", launcher_log.read_text(errors="replace"))
    if first:
        return failure_of(folder, int(first[2]), int(first[1]))
    ended = {"rank": None, "message": "torchrun ended before the workers did", "log": str(launcher_log)}
    return [*folder.errors(), ended][0]


def failure_of(folder: RunFolder, rank: int, status: int) -> dict[str, Any]:
    """The error of a run, given the first rank that ended and its exit status."""
    if status == 1 and (errors := folder.errors()):
        return errors[0]
    return {"rank": rank, "message": _describe_exit(status), "log": str(folder.log(rank))}


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", which the kernel sends when the machine is out of memory" if -status == signal.SIGKILL else ""
    return f"killed by {signal.Signals(-status).name}{hint}"

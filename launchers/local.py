"""Runs a recipe on this machine, through nemo-run's local executor."""

import contextlib
import os
import re
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launchers.environment import usable_cores
from launchers.overlay.folder import Overlay
from launchers.run_folder import RunFolder
from launchers.settings import Launch
from launchers.task import LAUNCHER_PID, PYTHON, STOP_SECONDS, worker_python, worker_task
from recipes.api.recipe import Recipe

if TYPE_CHECKING:
    import nemo_run as run

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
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
    """Train the folder's plan, and return its result. Ctrl-C ends the run in the state "interrupted"."""
    try:
        with stop_signals_interrupt():
            succeeded = _run(folder, on_step)
    except KeyboardInterrupt:
        folder.finish("interrupted")
    else:
        # nemo-run's word alone is not enough: it has reported success for jobs that failed.
        if not succeeded or folder.result()["state"] != "succeeded":
            folder.finish("failed", error=_first_failure(folder))
    return folder.result()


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
            _interrupt_on_stop_signals()  # the scheduler has just put in handlers of its own
            while True:
                time.sleep(POLL_SECONDS)
                state = state_of(job, experiment)
                steps, offset = folder.steps_from(offset)
                for step in steps:
                    on_step(step)
                if is_terminal(state):
                    return state == AppState.SUCCEEDED
        finally:
            _stop_torchrun(job.task.args[0])
            experiment.detach = True  # or leaving the block would wait for the job once more


def _stop_torchrun(argument: str) -> None:
    import psutil

    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if argument in child.cmdline():
                stop_with_workers(child.pid)


def stop_with_workers(pid: int) -> None:
    """Gives a process's children time to flush their metrics, and then kills it and all below it.

    Under torchrun each worker leads a session of its own, so no signal to a group would reach them all.
    """
    import psutil

    def is_working(process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE
        return False

    def send(number: int, processes: list[psutil.Process]) -> None:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # a second Ctrl-C must not cut this short
    parent = psutil.Process(pid)
    parent.suspend()  # so that it starts no more
    workers, doomed = parent.children(), [parent, *parent.children(recursive=True)]
    send(signal.SIGTERM, workers)
    deadline = time.monotonic() + STOP_SECONDS
    while any(map(is_working, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    send(signal.SIGKILL, doomed)
    psutil.wait_procs(doomed, timeout=2)


def _interrupt_on_stop_signals() -> dict[int, Any]:
    # Under nohup, a hang-up stays ignored.
    heeded = [
        number for number in STOP_SIGNALS if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
    ]
    return {number: signal.signal(number, signal.default_int_handler) for number in heeded}


@contextlib.contextmanager
def stop_signals_interrupt() -> Iterator[None]:
    previous = _interrupt_on_stop_signals()
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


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

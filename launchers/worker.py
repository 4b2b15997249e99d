"""One rank of a run: `python -m launchers.worker RUN_FOLDER`, percent-encoded, under torchrun or srun."""

import contextlib
import os
import pkgutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from launchers import environment, network
from launchers.machine import build_faults
from launchers.nsys import nsys_command, nsys_faults
from launchers.rank import log_to, run_as_rank
from launchers.run_folder import CUT_SHORT, RunFolder
from launchers.task import LAUNCHER_PID, STOP_NOW, STOP_SECONDS
from recipes.api.recipe import Recipe
from recipes.backend.loading import import_training
from recipes.checks.installed import stack_faults
from recipes.datasets.index.store import use_run_folder
from recipes.spec.faults import RecipeError
from recipes.stored.stopping import stop_on_notice, stop_requested
from recipes.stored.weights import WeightsError

TERMINATED = 128 + signal.SIGTERM
ORPHAN_SECONDS = 600  # for a last step and a save, once the launcher is gone
UNDER_NSYS = "MEGARECIPES_UNDER_NSYS"


def main(folder: RunFolder, rank: int) -> int:
    log_to(folder.log(rank))
    for number in (signal.SIGTERM, STOP_NOW):
        signal.signal(number, _terminate)
    threading.Thread(target=_exit_when_orphaned, args=[folder], daemon=True).start()
    try:
        recipe = folder.recipe()
        if recipe.saving.save:
            stop_on_notice()
        if rank == 0:
            folder.save_environment(environment.describe())
        if faults := stack_faults(recipe) + build_faults(recipe) + nsys_faults(recipe):
            folder.save_error(rank, "; ".join(f"{fault.message}; fix: {fault.fix}" for fault in faults))
            return 1
        if recipe.records.nsys and recipe.records.profiles(rank) and not os.getenv(UNDER_NSYS):
            (folder.path / "profiles").mkdir(exist_ok=True)
            os.execvpe("nsys", nsys_command(folder, rank) + sys.orig_argv, os.environ | {UNDER_NSYS: "1"})
        reads_network = rank == 0 and recipe.hardware.nodes > 1 and not recipe.hardware.is_cpu
        if reads_network:
            network.log_the_choice()
        use_run_folder(folder.path)
        import_training(recipe)
        effective = _work(folder, recipe, folder.add_step if rank == 0 else lambda metrics: None)
        if effective:
            effective["network"] = network.chosen_network(folder.log(0)) if reads_network else None
        if rank == 0 and stop_requested.is_set() and not folder.has_ended():
            (folder.path / CUT_SHORT).touch()
        elif rank == 0:
            folder.finish("succeeded", effective=effective)
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else 1
    except Exception as error:
        with contextlib.suppress(OSError):  # the disk is full, which the launcher then finds
            traceback.print_exc()
            if stop_requested.is_set() and not isinstance(error, WeightsError):
                # The signal also ends processes that are not ours to shield, such as the compiler's.
                (folder.path / CUT_SHORT).touch()
            folder.save_error(rank, "; ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])]))
        return 1
    return 0


def _work(folder: RunFolder, recipe: Recipe, record_step: Callable[[dict[str, Any]], None]) -> Any:
    if work := folder.work():
        return pkgutil.resolve_name(work.pop("function"))(recipe, record_step, **work)
    if folder.has_ended():  # it lost a node after its last save, and was requeued
        return None
    from launchers.watchdog import Watchdog
    from recipes.backend.train import train

    Watchdog(folder, int(os.environ["RANK"]), recipe.communication.hang_minutes).start()
    return train(recipe, folder.path, record_step)


def _terminate(*args: Any) -> None:
    """Handle a signal by unwinding, which flushes the metrics.

    Lightning would go on to a step that never ends if another rank has died.
    """
    for number in (signal.SIGTERM, STOP_NOW):
        signal.signal(number, signal.SIG_IGN)
    threading.Timer(STOP_SECONDS, os._exit, [TERMINATED]).start()
    if sys.exception() is None:  # or it is unwinding already, from the loss of that rank
        raise SystemExit(TERMINATED)


def _exit_when_orphaned(folder: RunFolder) -> None:
    """End this process once its launcher is gone, after a save if it has steps to lose.

    A killed launcher cannot stop its workers, which would hold their GPUs.
    """
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        owners = [psutil.Process(int(pid)) for pid in (os.getppid(), os.getenv(LAUNCHER_PID)) if pid]
        while all(owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE for owner in owners):
            time.sleep(1)
    with contextlib.suppress(RecipeError):  # the folder may have gone too
        if folder.has_steps_to_save():
            stop_requested.set()
            time.sleep(ORPHAN_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    run_as_rank(main)

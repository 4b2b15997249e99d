"""What a launcher does on Ctrl-C, SIGTERM and a hang-up: its workers save, and then all of them end."""

import contextlib
import signal
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from launchers.run_folder import RunFolder
from launchers.task import STOP_NOW, STOP_SECONDS

if TYPE_CHECKING:
    from psutil import Process

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
ECHO_SECONDS = 0.1  # within which a signal can come twice, from a wrapper and from its terminal


def interrupt_on_stop_signals() -> dict[int, Any]:
    """Make the first of these signals a KeyboardInterrupt. Returns the handlers from before."""
    # Under nohup, a hang-up stays ignored.
    heeded = [each for each in STOP_SIGNALS if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN]
    return {number: signal.signal(number, _interrupt) for number in heeded}


@contextlib.contextmanager
def stop_signals_interrupt() -> Iterator[None]:
    previous = interrupt_on_stop_signals()
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def stop_with_workers(pid: int, folder: RunFolder) -> None:
    """End a process and all below it. Its children first save the run, unless Ctrl-C comes again.

    Under torchrun each worker leads a session of its own, so no signal to a group would reach them all.
    """
    import psutil

    _ignore_stop_signals()
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        doomed = [parent, *parent.children(recursive=True)]
        if folder.has_steps_to_save():
            _await_save(parent.children())
        with contextlib.suppress(psutil.NoSuchProcess):
            parent.suspend()  # so that it starts no more
            workers, doomed = parent.children(), [*doomed, *parent.children(recursive=True)]
            _send(STOP_NOW, workers)
            _await_end(workers, STOP_SECONDS)
        _send(signal.SIGKILL, doomed)
        psutil.wait_procs(doomed, timeout=2)


def _await_save(workers: list["Process"]) -> None:
    _send(signal.SIGUSR1, workers)
    time.sleep(ECHO_SECONDS)
    with contextlib.suppress(KeyboardInterrupt):
        signal.signal(signal.SIGINT, _interrupt)
        with contextlib.suppress(OSError):  # the terminal may have gone
            print("saving after this step; Ctrl-C again stops at once, without saving", file=sys.stderr, flush=True)
        _await_end(workers, float("inf"))
        _ignore_stop_signals()


def _await_end(processes: list["Process"], seconds: float) -> None:
    import psutil

    deadline = time.monotonic() + seconds
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.05)


def _send(number: int, processes: list["Process"]) -> None:
    import psutil

    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _interrupt(*args: Any) -> None:
    _ignore_stop_signals()  # so that no other cuts the clean-up short
    raise KeyboardInterrupt


def _ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)

"""What makes a run stop early: a signal, or a wait that does not end."""

import os
import signal
import threading
import time
from typing import Any

# A variable that a batch script sets if it can requeue a job that has saved and stopped.
SAVES_ON_SIGNAL = "MEGARECIPES_SAVES_ON_SIGNAL"
NOTICES = (signal.SIGUSR1, signal.SIGTERM)  # Slurm sends the first near the time limit, and the second on preemption
# Set on any rank, this makes all of them save and stop after the step that is under way.
stop_requested = threading.Event()


class Wait:
    """A context that other threads can time."""

    since: float | None = None

    def __enter__(self) -> None:
        self.since = time.monotonic()

    def __exit__(self, *error: object) -> None:
        self.since = None

    def seconds(self) -> float:
        """Of the wait that is under way, or else 0."""
        return time.monotonic() - since if (since := self.since) else 0


data_wait = Wait()  # the training thread's, for a batch


def stop_on_notice() -> None:
    """From now on, a notice sets `stop_requested` and does not end the process."""
    for number in NOTICES:
        signal.signal(number, lambda *_: stop_requested.set())


def can_be_requeued() -> bool:
    return bool(os.getenv(SAVES_ON_SIGNAL))


class DeferredSignals:
    """Holds back Ctrl-C and the notices until `release`, and sets `stop_requested` in their place.

    A second Ctrl-C is not held back.
    """

    def __init__(self) -> None:
        self.received: list[int] = []
        numbers = (signal.SIGINT, *NOTICES) if threading.current_thread() is threading.main_thread() else ()
        self.handlers = {number: signal.signal(number, self._receive) for number in numbers}

    def release(self, deliver: bool = True) -> None:
        """Put the earlier handlers back, and let them have the first signal that came."""
        for number, handler in self.handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if deliver and self.received:
            stop_requested.clear()  # a script may catch the signal, and train again
            signal.raise_signal(self.received[0])

    def _receive(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt
        self.received.append(number)
        stop_requested.set()

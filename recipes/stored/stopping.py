"""The signals that make a run save and stop."""

import os
import signal
import threading
from typing import Any

# A variable that a batch script sets if it can requeue a job that has saved and stopped.
SAVES_ON_SIGNAL = "MEGARECIPES_SAVES_ON_SIGNAL"
NOTICES = (signal.SIGUSR1, signal.SIGTERM)  # Slurm sends the first near the time limit, and the second on preemption
# Set on any rank, this makes all of them save and stop after the step that is under way.
stop_requested = threading.Event()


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

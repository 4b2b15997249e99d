"""Sharing a pass over the data among all cores."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

from recipes.spec.faults import refusal

ALONE_SECONDS = 0.3  # work that ends sooner is not worth starting processes for
Part = TypeVar("Part")
Result = TypeVar("Result")

_work: Any = None  # in a forked process


def chunks(items: Iterable[Part], size: int) -> Iterator[list[Part]]:
    rest = iter(items)
    while chunk := list(islice(rest, size)):
        yield chunk


def on_all_cores(work: Callable[[Part], Result], parts: Iterable[Part]) -> Iterator[Result]:
    """`map`, in order. The processes are forked, so `work` may be any closure; parts and results are pickled."""
    rest, due = iter(parts), time.monotonic() + ALONE_SECONDS
    for part in rest:
        if time.monotonic() >= due and (cores := _cores()) > 1:
            yield from _forked(work, chain([part], rest), cores)
            return
        yield work(part)


def _cores() -> int:
    import multiprocessing

    if multiprocessing.current_process().daemon:  # which may have no children
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _forked(work: Callable[[Part], Result], parts: Iterator[Part], cores: int) -> Iterator[Result]:
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
    from multiprocessing import get_context

    first = list(islice(parts, 2 * cores))
    pool = ProcessPoolExecutor(min(cores, len(first)), get_context("fork"), _start, (work, os.getpid()))
    try:
        pending = deque(pool.submit(_call, part) for part in first)
        while pending:
            yield pending.popleft().result()
            pending.extend(pool.submit(_call, part) for part in islice(parts, 1))
    except (BrokenExecutor, BlockingIOError):
        message = "a process that was reading --data was killed or could not start, most likely for lack of memory"
        raise refusal("data", message, "use fewer cores, as with `taskset -c 0-3 megarecipes ...`") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(work: Callable[[Any], Any], parent: int) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches all of them, and only the parent answers it
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_when_orphaned, args=(parent,), daemon=True).start()


def _call(part: Any) -> Any:
    return _work(part)


def _exit_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)

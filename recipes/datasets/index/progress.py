"""How far a long pass over the data is, on stderr."""

import sys
from typing import Any

QUIET_SECONDS = 2.0  # a pass that ends sooner says nothing
REDRAW_SECONDS, LOG_SECONDS = 0.2, 15.0  # on a terminal, and elsewhere


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def progress_bar(doing: str, total: int | None, unit: str) -> Any:
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # it would start a thread, and the pass forks
    interval = REDRAW_SECONDS if sys.stderr.isatty() else LOG_SECONDS
    return tqdm(None, doing, total, unit=f" {unit}", delay=QUIET_SECONDS, mininterval=interval, miniters=1, leave=False)

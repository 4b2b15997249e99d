"""How far a long pass over the data is, on stderr."""

import sys
import time

from recipes.spec.faults import plural

QUIET_SECONDS = 2.0  # a pass that ends sooner says nothing
REDRAW_SECONDS, LINE_SECONDS = 0.2, 15.0  # on a terminal, and elsewhere


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class Progress:
    def __init__(self, doing: str, total: int | None, unit: str) -> None:
        self.doing, self.total, self.unit, self.done = doing, total, unit, 0
        self.started, self.is_drawn = time.monotonic(), False
        self.due = self.started + QUIET_SECONDS

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *error: object) -> None:
        if self.is_drawn:
            print("\r\033[K", end="", file=sys.stderr, flush=True)

    def add(self, count: int) -> None:
        self.done += count
        if (now := time.monotonic()) < self.due:
            return
        line = f"{self.doing}: {self.done:,}{f' of {self.total:,}' if self.total else ''} {self.unit}"
        if self.total and 0 < self.done < self.total:
            left = (now - self.started) * (self.total - self.done) / self.done
            time_left = plural(round(left / 60), "minute") if left > 90 else plural(round(left) or 1, "second")
            line += f", about {time_left} left"
        self.is_drawn = sys.stderr.isatty()
        self.due = now + (REDRAW_SECONDS if self.is_drawn else LINE_SECONDS)
        print(f"\r{line}\033[K" if self.is_drawn else f"{line}\n", end="", file=sys.stderr, flush=True)

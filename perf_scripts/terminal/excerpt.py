"""The lines of a log that say why a run failed."""

import re

from launchers.run_folder import START

LINES = 20
TRACEBACK, CRASH = "Traceback (most recent call last):", "Fatal Python error"


def excerpt(log: str, message: str) -> list[str]:
    """From the log's last start: the traceback that ends in `message`, the stack of a crash, or else the last lines."""
    lines = re.split(rf"{START}.*\n", log)[-1].splitlines()
    kind = message.partition(":")[0]
    raised = [n for n, line in enumerate(lines) if re.match(rf"([\w.]+\.)?{re.escape(kind)}(:|$)", line)]
    opened = [n for n, line in enumerate(lines) if line == TRACEBACK and raised and n < raised[-1]]
    if opened:
        return lines[opened[-1] : raised[-1] + 1][-LINES:]
    if crashed := [n for n, line in enumerate(lines) if line.startswith(CRASH)]:
        return lines[crashed[0] :][:LINES]
    return _without_repeats(lines)[-LINES:]


def _without_repeats(lines: list[str]) -> list[str]:
    """The last of each set of lines that differ only in their numbers."""
    last = {re.sub(r"\d+", "", line): place for place, line in enumerate(lines) if line.strip()}
    return [lines[place] for place in sorted(last.values())]
